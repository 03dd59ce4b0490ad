"""An encoder from a transformers model outlives the version of transformers that it was made with."""

import hashlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import noise_images, read

import augwise
from augwise.errors import InputError
from augwise.models.backbones.joined import Joined, joined_encoder
from augwise.models.backbones.transformers_model import with_later_names
from augwise.models.registry import EncoderStamp, save_encoder, stamped_encoder
from augwise.storage.tensors import read_info, write_tensors

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
WIDE = SMALL | {"intermediate_size": 32}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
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
    (
        "swin",
        SWIN,
        "encoder.layers.1.blocks.0.attention.self.key.bias",
        "encoder.layers.1.blocks.0.attention.k_proj.bias",
    ),
    ("clip_vision_model", WIDE, "vision_model.post_layernorm.bias", "post_layernorm.bias"),
    ("siglip_vision_model", WIDE, "vision_model.head.probe", "head.probe"),
]


def save_model(kind, sizes, folder):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for tensor in model.parameters():  # so that no two are alike
        tensor.data += 0.1 * torch.rand(tensor.shape)
    model.save_pretrained(folder)


def released_fingerprint(spec, weights):
    digest = hashlib.sha256(repr((spec.size, spec.framing, spec.mean, spec.std, spec.value_range)).encode())
    for name in sorted(weights):
        digest.update(weights[name].numpy().tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize(("kind", "sizes", "published_name", "later_name"), MODELS, ids=[each[0] for each in MODELS])
def test_published_names_are_stored_and_both_released_spellings_load(kind, sizes, published_name, later_name, tmp_path):
    save_model(kind, sizes, tmp_path / "model")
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
    assert tmp_path.name not in str([read_info(tmp_path / f"{name}.safetensors") for name in ("new", "joined")])


def test_swin_is_known_by_a_fingerprint_from_when_its_index_was_a_weight(tmp_path):
    save_model("swin", SWIN, tmp_path)
    encoder = augwise.load(tmp_path)
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    offsets = places[:, None] - places + 3
    index = 7 * offsets[..., 0] + offsets[..., 1]
    weights = load_file(tmp_path / "model.safetensors")
    weights |= {f"encoder.layers.{stage}.blocks.0.attention.self.relative_position_index": index for stage in (0, 1)}
    assert encoder.has_fingerprint(released_fingerprint(encoder.spec, weights))


def test_a_classifier_from_before_processor_configs_were_read_keeps_its_preprocessing(tmp_path):
    save_model("clip_vision_model", WIDE, tmp_path)
    earlier = augwise.load(tmp_path)
    settings = {"size": {"shortest_edge": 48}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 3}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    today = augwise.load(tmp_path)
    assert today.spec.mean != earlier.spec.mean
    for encoder in (earlier, today, earlier.variant(size=64)):
        assert stamped_encoder(tmp_path, EncoderStamp.of(encoder), None, "FILE").spec == encoder.spec
    with pytest.raises(InputError, match="another encoder"):
        stamped_encoder(tmp_path, EncoderStamp(encoder="0" * 16), None, "FILE")
