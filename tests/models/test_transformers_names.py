"""An encoder from a transformers model outlives the version of transformers that it was made with."""

import hashlib

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import noise_images, read

import augwise
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.backbones.transformers_model import with_later_names
from augwise.models.registry import save_encoder
from augwise.storage.tensors import write_tensors

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = SMALL | {"intermediate_size": 32}
# A model's type, its config, and one name that it has as published and in transformers 5.27.
MODELS = [
    ("vit", WIDE, "encoder.layer.1.output.dense.bias", "layers.1.mlp.fc2.bias"),
    (
        "dinov2_with_registers",
        SMALL,
        "encoder.layer.1.attention.attention.key.bias",
        "encoder.layer.1.attention.k_proj.bias",
    ),
    (
        "dinov2",
        SMALL | {"use_swiglu_ffn": True},
        "encoder.layer.1.mlp.weights_in.bias",
        "encoder.layer.1.mlp.up_proj.bias",
    ),
    ("dinov3_vit", WIDE, "layer.1.norm1.bias", "model.layer.1.norm1.bias"),
    ("clip_vision_model", WIDE, "vision_model.post_layernorm.bias", "post_layernorm.bias"),
    ("siglip_vision_model", WIDE, "vision_model.head.probe", "head.probe"),
]


def released_fingerprint(spec, weights):
    digest = hashlib.sha256(repr((spec.size, spec.framing, spec.mean, spec.std, spec.value_range)).encode())
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize(("kind", "sizes", "published_name", "later_name"), MODELS, ids=[each[0] for each in MODELS])
def test_published_names_are_stored_and_both_released_spellings_load(kind, sizes, published_name, later_name, tmp_path):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for tensor in model.state_dict().values():  # so that no two are alike
        tensor += 0.1 * torch.rand(tensor.shape)
    model.save_pretrained(tmp_path / "model")
    encoder, views = augwise.load(tmp_path / "model"), torch.rand(2, 3, 32, 32)
    save_encoder(encoder, tmp_path / "new.safetensors")
    stored = load_file(tmp_path / "new.safetensors")
    published = {name.removeprefix("backbone.model."): tensor for name, tensor in stored.items()}
    later = with_later_names(published, kind)
    assert published_name in published and later_name in later
    assert encoder.fingerprint() == released_fingerprint(encoder.spec, published)

    for weights in (published, later):
        named = {f"backbone.model.{name}": tensor for name, tensor in weights.items()}
        write_tensors(tmp_path / "old.safetensors", "encoder", named, encoder.spec.model_dump(mode="json"))
        loaded = augwise.load(tmp_path / "old.safetensors")
        assert torch.equal(loaded(views), encoder(views))
        assert loaded.has_fingerprint(released_fingerprint(encoder.spec, weights))
        assert not loaded.variant(size=48).has_fingerprint(released_fingerprint(encoder.spec, weights))

    joined = joined_encoder(Joined(encoder, [0, 1, 2], None, {}), read(noise_images(2))[0])
    save_encoder(joined, tmp_path / "joined.safetensors")
    assert any(name.endswith(published_name) for name in load_file(tmp_path / "joined.safetensors"))
    assert augwise.load(tmp_path / "joined.safetensors").fingerprint() == joined.fingerprint()
