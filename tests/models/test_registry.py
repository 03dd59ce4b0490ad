"""One contract for every source of models, and each source against its own library."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import QUICK, cli, new_encoder, refusal, save_dinov2, save_image
from torch import nn

import augwise
from augwise.models.registry import as_encoder, save_encoder

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}


def own_module():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(2))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Folders as transformers and timm write them, of small networks with random weights."""
    root = tmp_path_factory.mktemp("models")
    save_dinov2(root / "dinov2")
    vit = transformers.ViTConfig(**SMALL, patch_size=8, intermediate_size=32)
    transformers.ViTForImageClassification(vit).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "vit")
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(resnet).save_pretrained(root / "resnet")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 28}, resample=3).save_pretrained(root / "resnet")
    network = timm.create_model("test_vit", img_size=32)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.8, "crop_mode": "squash"}
    timm.models._hub.save_for_hf(network, root / "timm", model_args={"img_size": 32}, safe_serialization=True)
    return root


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Smooth and oblong, and smaller than any model stores them."""
    root, random = tmp_path_factory.mktemp("photographs"), np.random.default_rng(0)
    for index in range(4):
        coarse = Image.fromarray(random.integers(0, 256, (5, 6, 3), np.uint8))
        save_image(root / f"{index}.png", np.array(coarse.resize((36, 24), Image.Resampling.BICUBIC)))
    return root


@pytest.mark.parametrize("source", ["dinov2", "vit", "resnet", "timm", "module"])
def test_every_source_embeds_at_another_size_trains_and_loads_without_its_origin(source, saved, folder, tmp_path):
    model = own_module() if source == "module" else str(saved / source)
    result = augwise.embed(model, folder, tmp_path / "a.npz", size=48)
    assert np.load(result.out)["embeddings"].std(axis=0).max() > 0
    augwise.train(folder, tmp_path / "run", **QUICK | {"init": model, "epochs": 1, "size": 32})
    encoder, views = augwise.load(tmp_path / "run"), torch.rand(3, 3, 32, 32)
    assert encoder(views).shape == (3, encoder.dim) and sum(part.dim for part in encoder.parts) == encoder.dim
    torch.testing.assert_close(encoder(views)[:1], encoder(views[:1]), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["dinov2", "vit", "resnet"])
def test_a_transformers_model_gives_transformers_own_embeddings(name, saved, photographs, tmp_path):
    images = [Image.open(file) for file in sorted(photographs.iterdir())]
    inputs = transformers.AutoImageProcessor.from_pretrained(saved / name)(images, return_tensors="pt")
    output = transformers.AutoModel.from_pretrained(saved / name)(**inputs)
    expected = (output.pooler_output.flatten(1) if name == "resnet" else output.last_hidden_state[:, 0]).detach()
    encoder = augwise.load(f"hf:{saved / name}")
    torch.testing.assert_close(encoder.backbone(inputs["pixel_values"]), expected, atol=1e-4, rtol=1e-4)
    found = np.load(augwise.embed(encoder, photographs, tmp_path / "a.npz", frame="center").out)["embeddings"]
    assert np.linalg.norm(found - expected.numpy()) < 0.05 * (expected - expected.mean(dim=0)).norm()


def test_a_timm_folder_gets_timms_interpolation_and_crop_mode(saved, photographs, tmp_path):
    network = timm.create_model(f"local-dir:{saved / 'timm'}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.open(file)) for file in sorted(photographs.iterdir())])).detach()
    result = augwise.embed(f"timm:local-dir:{saved / 'timm'}", photographs, tmp_path / "a.npz", frame="center")
    assert np.linalg.norm(np.load(result.out)["embeddings"] - expected.numpy()) < 0.05 * expected.std(dim=0).norm()


def test_dinov2_exports_to_timm_and_comes_back(saved, tmp_path):
    encoder, views = augwise.load(saved / "dinov2"), torch.rand(2, 3, 28, 28)
    augwise.export(saved / "dinov2", tmp_path / "out")
    network = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    torch.testing.assert_close(network(encoder.normalise(views)), encoder(views), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(augwise.load(tmp_path / "out")(views), encoder(views), atol=1e-4, rtol=1e-4)


def test_a_saved_module_gives_what_it_gave_and_the_users_own_is_untouched(tmp_path):
    module, views = own_module().train(), torch.rand(5, 3, 16, 16)
    save_encoder(as_encoder(module, size=16), tmp_path / "a.safetensors")
    assert module.training
    torch.testing.assert_close(augwise.load(tmp_path / "a.safetensors")(views), module.eval()(views).flatten(1))


def test_the_whole_frame_is_seen_unless_the_centre_is_asked_for(saved, tmp_path):
    for index in range(2):
        pixels = np.full((20, 80, 3), 128, np.uint8)
        pixels[:, :8] = 255 * index
        save_image(tmp_path / "edge" / f"{index}.png", pixels)
    whole, centre = (
        np.load(augwise.embed(saved / "dinov2", tmp_path / "edge", tmp_path / "a.npz", frame=frame).out)["embeddings"]
        for frame in (None, "center")
    )
    assert np.allclose(*centre, atol=1e-5) and not np.allclose(*whole, atol=1e-3)


def test_a_plain_state_dict_starts_a_run(folder, tmp_path):
    network = timm.create_model("test_resnet")
    save_file({f"module.{name}": each for name, each in network.state_dict().items()}, tmp_path / "own.safetensors")
    options = QUICK | {"init": tmp_path / "own.safetensors", "epochs": 1, "lr": 1e-9}
    augwise.train(folder, tmp_path / "run", **options, backbone="test_resnet")
    torch.testing.assert_close(augwise.load(tmp_path / "run").backbone.conv1[0].weight, network.conv1[0].weight)
    with pytest.raises(augwise.InputError, match="Name their --backbone"):
        augwise.train(folder, tmp_path / "other", **options)
    assert "holds plain weights" in refusal("embed", tmp_path / "own.safetensors", folder, "--out", tmp_path / "a.npz")


def test_a_classifier_given_as_a_model_is_named(trained, folder, tmp_path):
    classifier = augwise.predict(trained.out, folder, tmp_path / "a.csv").classifier
    assert "holds a classifier" in refusal("export", classifier, "--out", tmp_path / "a.onnx")


def test_code_that_comes_with_a_model_is_never_run(saved, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoModel": "mine.Mine"}}))
    (tmp_path / "mine.py").write_text("raise SystemExit")
    (tmp_path / "model.safetensors").symlink_to(saved / "vit" / "model.safetensors")
    with pytest.raises(augwise.InputError, match="runs no code"):
        augwise.load(tmp_path)


def test_a_download_is_announced_and_offline_says_where_to_put_the_model(saved, folder, tmp_path, monkeypatch):
    assert "hf download someone/model --local-dir" in refusal(
        "embed", "someone/model", folder, "--out", tmp_path / "a.npz"
    )
    size = lambda url, timeout: type("Metadata", (), {"size": 88e6 if url.endswith("safetensors") else 500})  # noqa: E731
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", size)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: saved / "dinov2" / name)
    result = cli("embed", "hf:someone/model", folder, "--out", tmp_path / "a.npz")
    assert result.exit_code == 0 and "Downloading someone/model (88 MB)" in result.stderr


def test_the_fingerprint_follows_the_preprocessing():
    encoder = new_encoder()
    other = augwise.Encoder(encoder.spec.model_copy(update={"mean": (0.1,) * 3}))
    variants = [encoder, other, encoder.variant(size=24), encoder.variant(frame="whole"), new_encoder(seed=1)]
    assert len({each.fingerprint() for each in variants}) == 5 and encoder.fingerprint() == new_encoder().fingerprint()
