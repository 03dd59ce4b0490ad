"""One contract for the inner layers of every backbone, and each source against its own library."""

import subprocess
import sys

import pytest
import torch
import transformers
from support import new_encoder, noise_images, read, save_dinov2
from torch import nn

import augwise
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.registry import as_encoder, save_encoder

SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = SMALL | {"intermediate_size": 32}
TRANSFORMERS = {
    "vit": WIDE,
    "deit": WIDE,
    "vit_mae": WIDE | {"mask_ratio": 0.75},
    "clip_vision_model": WIDE,
    "siglip_vision_model": WIDE,
    "dinov2_with_registers": SMALL | {"num_register_tokens": 4},
    "dinov3_vit": WIDE | {"num_register_tokens": 4},
    "swin": {"embed_dim": 8, "depths": [1, 1, 1], "num_heads": [1, 1, 1], "window_size": 2, "image_size": 32},
    "convnext": {"hidden_sizes": [8, 8, 16], "depths": [1, 1, 1], "num_stages": 3},
}
REGISTERS = {"name": "test_vit", "model_args": {"reg_tokens": 3, "depth": 3}}
# Whether each backbone has a class token, and its number of registers.
PREFIXES = {
    "tiny": (False, 0),
    "mirrored": (False, 0),
    "heads": (False, 0),
    "plain": (False, 0),
    "test_resnet": (False, 0),
    "test_convnext": (False, 0),
    "test_efficientnet": (False, 0),
    "test_vit": (True, 0),
    "timm_registers": (True, 3),
    "dinov2": (True, 0),
    "joined": (True, 0),
    "vit": (True, 0),
    "deit": (True, 1),
    "vit_mae": (True, 0),
    "clip_vision_model": (True, 0),
    "siglip_vision_model": (False, 0),
    "dinov2_with_registers": (True, 4),
    "dinov3_vit": (True, 4),
    "swin": (False, 0),
    "convnext": (False, 0),
}


def encoder_of(name):
    if name in TRANSFORMERS:
        return new_encoder(f"hf:{name}", size=32, architecture={"model_type": name, **TRANSFORMERS[name]})
    if name == "dinov2":
        return new_encoder("hf:dinov2", size=32, architecture={"model_type": "dinov2", **SMALL})
    if name == "joined":
        return joined_encoder(Joined(encoder_of("dinov2"), [0, 1, 2], None, {}), read(noise_images(2))[0])
    if name == "timm_registers":
        return new_encoder("test_vit", size=32, architecture=REGISTERS)
    if name == "mirrored":
        return new_encoder(size=32, architecture={"root": True, "mirrored": True})
    if name == "heads":
        return new_encoder(size=32, heads=("rotate",))
    return new_encoder(name, size=32)


def oblong_images(count=2):
    return torch.rand(count, 3, 32, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", PREFIXES)
def test_every_backbone_gives_its_layers(name):
    encoder, images = encoder_of(name), oblong_images().requires_grad_()
    has_class_token, registers = PREFIXES[name]
    embeddings, layers = encoder.forward_intermediates(images)

    torch.testing.assert_close(embeddings, encoder(images))
    assert len(layers) == encoder.num_layers >= 3
    assert encoder.num_prefix_tokens == has_class_token + registers
    for layer in layers:
        count, channels, rows, columns = layer.patches.shape
        assert (count, columns) == (2, 2 * rows)
        assert layer.class_token.shape == (2, channels) if has_class_token else layer.class_token is None
        assert layer.registers.shape == (2, registers, channels) if registers else layer.registers is None

    last, first = encoder.intermediates(images, [-1, 0])
    torch.testing.assert_close([first.patches, last.patches], [layers[0].patches, layers[-1].patches])
    # Each patch lies in its own place: the one at the top right depends most on the pixels there.
    (gradient,) = torch.autograd.grad(first.patches[0, :, 0, -1].square().sum(), images)
    quarters = gradient[0].square().sum(dim=0).view(2, 16, 2, 32).sum(dim=(1, 3))
    assert quarters.argmax() == 1 and not gradient[1].any()


@pytest.mark.parametrize("name", PREFIXES)
def test_an_early_layer_costs_less_than_the_last(name):
    encoder, calls = encoder_of(name), []
    for module in encoder.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    encoder.intermediates(oblong_images(), [0])
    early = len(calls)
    encoder.intermediates(oblong_images(), [-1])
    assert 0 < early < 0.7 * (len(calls) - early)


class Patches(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, images):
        return self.encoder.intermediates(images, [1], norm=True)[0].patches


@pytest.mark.slow
@pytest.mark.parametrize("name", PREFIXES)
def test_layers_can_be_traced(name):
    module = Patches(encoder_of(name))
    program = torch.export.export(module, (oblong_images(),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.testing.assert_close(program.module()(oblong_images(3)), module(oblong_images(3)))


@pytest.mark.parametrize("name", ["dinov2", "test_vit", "vit", "dinov3_vit", "clip_vision_model"])
def test_the_last_class_token_with_its_norm_is_the_embedding(name):
    embeddings, (last,) = encoder_of(name).forward_intermediates(oblong_images(), [-1], norm=True)
    torch.testing.assert_close(last.class_token, embeddings)


def test_dinov2_gives_the_hidden_states_of_transformers(tmp_path):
    encoder, images = augwise.load(save_dinov2(tmp_path)), torch.rand(2, 3, 28, 56)
    reference = transformers.AutoModel.from_pretrained(tmp_path)
    expected = reference(encoder.normalise(images), output_hidden_states=True).hidden_states[1:]
    for layer, tokens in zip(encoder.intermediates(images), expected, strict=True):
        torch.testing.assert_close(layer.class_token, tokens[:, 0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(layer.patches.flatten(2).mT, tokens[:, 1:], atol=1e-4, rtol=1e-4)


def test_a_layer_that_is_not_there_is_refused():
    with pytest.raises(augwise.InputError, match=r"no layer 3\. Choose from 0 to 2"):
        new_encoder().intermediates(oblong_images(), [3])
    own = as_encoder(nn.Flatten(), size=16)
    assert own.num_layers == 0 and own.forward_intermediates(oblong_images())[1] == []
    with pytest.raises(augwise.InputError, match="does not show its inner layers"):
        own.intermediates(oblong_images(), [-1])


@pytest.mark.slow
def test_dinov2_loads_without_the_slow_libraries_or_a_forward_pass(tmp_path):
    save_encoder(augwise.load(save_dinov2(tmp_path / "published")), tmp_path / "stored.safetensors")
    program = """
import sys, torch, augwise
torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: sys.exit("a forward pass"))
assert [augwise.load(model, size=42).dim for model in sys.argv[1:]] == [16, 16]
assert not {"timm", "torchvision", "transformers", "huggingface_hub", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "published", tmp_path / "stored.safetensors"], check=True)
