"""The names of a transformers model's parameters.

transformers renames them in memory from one version to the next, but always reads the names under which a model was
published. So augwise stores those. Format version 2 stored the names in memory, which in transformers 5.0 were the
published ones, and in 5.27 were not.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from augwise.models.weights import Weights

# Pairs of a part of a published name and what transformers 5.27 calls it.
_ATTENTION = (
    ("attention.attention.query", "attention.q_proj"),
    ("attention.attention.key", "attention.k_proj"),
    ("attention.attention.value", "attention.v_proj"),
    ("attention.output.dense", "attention.o_proj"),
)
_MLP = (("intermediate.dense", "mlp.fc1"), ("output.dense", "mlp.fc2"))
_VIT = (("encoder.layer.", "layers."), *_ATTENTION, *_MLP)
_SWIN = (
    *((published.replace(".attention.", ".self."), later) for published, later in _ATTENTION),
    ("attention.self.relative_position", "attention.relative_position_bias.relative_position"),
    *_MLP,
)
_DINOV2 = (*_ATTENTION, ("mlp.weights_out", "mlp.down_proj"))
_RENAMED = {
    "vit": _VIT,
    "vit_mae": _VIT,
    "vit_msn": _VIT,
    "deit": _VIT,
    "ijepa": _VIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": (("layer.", "model.layer."),),
    "dinov3_convnext": (("stages.", "model.stages."),),
    "swin": _SWIN,
}
# A large DINOv2 was published with one layer where 5.27 has two.
_FUSED = "mlp.weights_in"
_HALVES = ("mlp.gate_proj", "mlp.up_proj")
# Swin computes this table from its sizes. transformers 5.0 counted it among the weights.
COMPUTED = "relative_position_index"
# These were published as one tower of a model of images and text.
_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_TOWER = "vision_model."


def published_weights(model: Any) -> Weights:
    """As `save_pretrained` would write them."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = with_published_names(revert_weight_conversion(model, model.state_dict()), model.config.model_type)
    is_swin = model.config.model_type == "swin"
    return {name: tensor for name, tensor in weights.items() if not (is_swin and name.endswith(COMPUTED))}


def early_weights(model: Any) -> Weights:
    """As transformers 5.0 had them in memory."""
    kind = model.config.model_type
    weights = published_weights(model)
    if kind == "swin":
        return weights | with_published_names({n: t for n, t in model.named_buffers() if n.endswith(COMPUTED)}, kind)
    if kind == "pixio":  # a later version takes its MLP for a renamed one
        for published, later in _MLP:
            weights = {re.sub(rf"(?<=\d\.){published}", later, name): tensor for name, tensor in weights.items()}
    return weights


def with_published_names(weights: Mapping[str, Tensor], model_type: str) -> Weights:
    """From the published names, or from those of transformers 5.27."""
    renamed = {}
    for name, tensor in weights.items():
        for published, later in _RENAMED.get(model_type, ()):
            name = name.replace(later, published)
        if model_type in _TOWERS and not name.startswith(_TOWER):
            name = _TOWER + name
        renamed[name] = tensor
    if _RENAMED.get(model_type) is _DINOV2:
        gate, up = _HALVES
        for name in [name for name in renamed if gate in name]:
            halves = [renamed.pop(name), renamed.pop(name.replace(gate, up))]
            renamed[name.replace(gate, _FUSED)] = torch.cat(halves)
    return renamed


def with_later_names(weights: Mapping[str, Tensor], model_type: str) -> Weights:
    """From the published names to those of transformers 5.27."""
    renamed: Weights = {}
    for name, tensor in weights.items():
        for published, later in _RENAMED.get(model_type, ()):
            name = name.replace(published, later)
        if _FUSED in name:
            renamed |= {name.replace(_FUSED, half): part for half, part in zip(_HALVES, tensor.chunk(2), strict=True)}
        else:
            renamed[name.removeprefix(_TOWER)] = tensor
    return renamed
