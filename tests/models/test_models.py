import numpy as np
import pytest
import timm
import torch
from support import QUICK, new_encoder, noise_images

import augwise
from augwise.models.backbones.tiny import Decorrelation, Whitening
from augwise.models.registry import save_encoder

BACKBONES = ["resnet10t", "test_efficientnet", "test_convnext", "test_vit"]


@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize("backbone", ["tiny", *(pytest.param(name, marks=pytest.mark.slow) for name in BACKBONES)])
def test_any_backbone_trains_and_loads_back(backbone, channels, tmp_path):
    images = noise_images(16, 32, 32, channels, np.uint16) // 16
    augwise.train(images, tmp_path, **QUICK | {"backbone": backbone, "size": 32, "epochs": 1})
    encoder, views = augwise.load(tmp_path), torch.rand(3, channels, 32, 32)
    assert not encoder.training and 3900 < encoder.spec.value_range.high[0] < 4096
    assert encoder(views).shape == (3, encoder.dim)
    torch.testing.assert_close(encoder(views)[:1], encoder(views[:1]), atol=1e-3, rtol=1e-3)


def test_saving_changes_no_output(tmp_path):
    encoder, views = new_encoder(), torch.rand(4, 3, 16, 16)
    encoder.train()(views)
    save_encoder(encoder.eval(), tmp_path / "a.safetensors")
    assert torch.equal(augwise.load(tmp_path / "a.safetensors")(views), encoder(views))


def test_a_small_resnet_gets_the_cifar_stem(folder, tmp_path):
    augwise.train(folder, tmp_path, **QUICK | {"backbone": "resnet18", "epochs": 1, "size": 8})
    resnet = augwise.load(tmp_path).backbone
    assert (resnet.conv1.kernel_size, resnet.conv1.stride, type(resnet.maxpool)) == ((3, 3), (1, 1), torch.nn.Identity)


def test_a_pretrained_model_is_timms_with_its_own_preprocessing(folder, tmp_path, monkeypatch):
    reference = timm.create_model("test_resnet", num_classes=0).eval()
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained", lambda model, **options: model.load_state_dict(reference.state_dict())
    )
    config, views = timm.data.resolve_model_data_config(reference), torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(augwise.load("timm:test_resnet")(views), reference((views - mean) / std))

    augwise.train(folder, tmp_path, **QUICK | {"init": "timm:test_resnet", "lr": 1e-9})
    torch.testing.assert_close(augwise.load(tmp_path).backbone.conv1[0].weight, reference.conv1[0].weight)


def test_the_whitening_stem_decorrelates_patches():
    images = torch.randn(200, 3, 16, 16).cumsum(dim=2).cumsum(dim=3)
    stem = Whitening(3)
    stem.fit(images)
    outputs = torch.conv2d(images, stem.filters[:16], stride=4).movedim(1, -1).flatten(0, 2)
    torch.testing.assert_close(outputs.T @ outputs / len(outputs), torch.eye(16), atol=0.01, rtol=0)


def test_an_encoder_explains_the_input_it_wants():
    with pytest.raises(augwise.InputError, match=r"floats from 0 to 1, shaped \[N,3,H,W\]"):
        new_encoder()(torch.zeros(2, 16, 16, 3, dtype=torch.uint8))


def test_decorrelation_evens_out_the_components_and_only_in_evaluation_mode():
    features, layer = torch.randn(2000, 6) @ torch.randn(6, 6) * 3, Decorrelation(6)
    layer.fit(features)
    assert layer(features) is features
    before, after = (torch.linalg.eigvalsh(x.T @ x / 2000) for x in (features, layer.eval()(features)))
    torch.testing.assert_close(after, before / (before + 0.5), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "mirrored"),
    [
        ({}, True),
        ({"policy": "crop+vflip"}, False),
        ({"pooling": "mean"}, False),
        ({"method": "looc", "heads": "rotate", "queue_size": 16}, False),
    ],
)
def test_tiny_embeds_the_mirror_image_only_if_it_learnt_to_ignore_mirroring(options, mirrored, tmp_path):
    augwise.train(noise_images(16, 16, 16, 3), tmp_path, **QUICK | {"epochs": 1} | options)
    encoder, views = augwise.load(tmp_path), torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(encoder(views), encoder(views.flip(3)), atol=1e-4) == mirrored

    maps = encoder.backbone.last[:2](encoder.backbone.early(encoder.backbone.stem(encoder.normalise(views))))
    means = maps.mean(dim=(2, 3))
    torch.testing.assert_close(encoder.backbone.last[2](maps), means if "pooling" in options else (means + 0.01).sqrt())


def test_only_tiny_has_a_choice_of_pooling(folder, tmp_path):
    with pytest.raises(augwise.InputError, match="Leave out --pooling"):
        augwise.train(folder, tmp_path, **QUICK, backbone="test_resnet", pooling="mean")
