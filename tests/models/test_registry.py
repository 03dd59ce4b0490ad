"""One contract for every source of models, and each source against its own library."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import QUICK, new_encoder, refusal, save_dinov2, save_image
from torch import nn

import augwise
from augwise.models.registry import as_encoder, save_encoder

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
SIZES = {"depth": 2, "embed_dim": 24}


def own_module():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(2))


def save_without_arguments(network, folder):
    """As UNI is published: its config names an architecture of timm's, but not all that was changed in it."""
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": network.num_classes, "model_args": SIZES}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {"classifier": "head"}}))
    torch.save(network.state_dict(), folder / "pytorch_model.bin")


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


@pytest.mark.parametrize("classes", [0, 10])
@pytest.mark.parametrize(
    "needed",
    [
        {"init_values": 0.5},
        {"reg_tokens": 4, "no_embed_class": True, "mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU},
    ],
)
def test_arguments_that_a_timm_config_leaves_out_are_read_from_the_weights(needed, classes, tmp_path):
    network = timm.create_model("vit_tiny_patch16_224", num_classes=classes, **SIZES | needed).eval()
    save_without_arguments(network, tmp_path)
    save_encoder(augwise.load(tmp_path), tmp_path / "ours.safetensors")
    encoder, views = augwise.load(tmp_path / "ours.safetensors"), torch.rand(2, 3, 224, 224)
    network.reset_classifier(0)
    torch.testing.assert_close(encoder(views), network(encoder.normalise(views)))


@pytest.mark.parametrize("classes", [0, 10])
def test_timm_weights_that_do_not_fit_are_named(classes, tmp_path):
    network = timm.create_model("vit_tiny_patch16_224", num_classes=classes, **SIZES, qk_norm=True)
    save_without_arguments(network, tmp_path)
    with pytest.raises(augwise.InputError, match=r"unexpected: blocks.0.attn.q_norm.*model_args"):
        augwise.load(tmp_path)


def test_a_model_of_images_and_text_brings_its_own_preprocessing(tmp_path):
    vision = SMALL | {"image_size": 256, "patch_size": 64, "intermediate_size": 16}
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.SiglipModel(transformers.SiglipConfig(vision_config=vision, text_config=text)).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.SiglipImageProcessor(size={"height": 256, "width": 256})
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    encoder, views = augwise.load(tmp_path), torch.rand(2, 3, 256, 256)
    assert (encoder.spec.size, encoder.spec.mean, encoder.spec.interpolation) == (256, (0.5,) * 3, "bicubic")
    torch.testing.assert_close(encoder(views), model.vision_model(views * 2 - 1).pooler_output)


def test_naflex_gives_transformers_own_embeddings(tmp_path):
    config = transformers.Siglip2VisionConfig(**SMALL, intermediate_size=16, patch_size=8, num_patches=16)
    model = transformers.Siglip2VisionModel(config).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = model(**processor([Image.fromarray(pixels)], return_tensors="pt")).pooler_output
    encoder = augwise.load(tmp_path)
    assert encoder.spec.size == 32
    torch.testing.assert_close(encoder(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255), expected)


def test_mae_sees_every_patch(tmp_path):
    config = transformers.ViTMAEConfig(**SMALL, patch_size=8, decoder_hidden_size=16, decoder_num_hidden_layers=1)
    transformers.ViTMAEForPreTraining(config).save_pretrained(tmp_path)
    reference = transformers.ViTMAEModel.from_pretrained(tmp_path, mask_ratio=0.0)
    encoder, views = augwise.load(tmp_path), torch.rand(2, 3, 32, 32)
    expected = reference(encoder.normalise(views)).last_hidden_state[:, 0]
    torch.testing.assert_close(encoder(views), expected, atol=1e-4, rtol=1e-4)


def test_the_fingerprint_follows_the_preprocessing():
    encoder = new_encoder()
    other = augwise.Encoder(encoder.spec.model_copy(update={"mean": (0.1,) * 3}))
    variants = [encoder, other, encoder.variant(size=24), encoder.variant(frame="whole"), new_encoder(seed=1)]
    assert len({each.fingerprint() for each in variants}) == 5 and encoder.fingerprint() == new_encoder().fingerprint()
