"""The pooled inner layers of a joined encoder of format version 2.

Its projections were fitted on exactly these features, which count registers as patches and take timm's layers
before their activations in some networks. So such a file cannot be read through `Encoder.forward_intermediates`.
"""

from __future__ import annotations

import math
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from augwise.models.backbones.dinov2 import Dinov2
from augwise.models.backbones.transformers_model import TransformersModel, layers_of
from augwise.models.encoder import Encoder

_MOST_LAYERS = 5


class _Pooled(threading.local):
    features: list[Tensor] | None = None


_POOLED = _Pooled()


def watch_layers(encoder: Encoder) -> None:
    """Call it once, before `released_features`."""
    layers = _layers(encoder.backbone)
    layers = layers[len(layers) // 4 :]
    step = max(1, math.ceil(len(layers) / _MOST_LAYERS))
    for layer in layers[::-step]:
        layer.register_forward_hook(_pool)


def released_features(encoder: Encoder, images: Tensor) -> Tensor:
    """The embedding, and then the pooled layers."""
    pooled: list[Tensor] = []
    _POOLED.features = pooled
    try:
        embeddings = encoder(images)
    finally:
        _POOLED.features = None
    return torch.cat([embeddings, *pooled], dim=1)


def _layers(network: nn.Module) -> list[nn.Module]:
    if isinstance(network, Dinov2 | TransformersModel):
        return layers_of(network)
    info = getattr(network, "feature_info", [])
    try:
        return [network.get_submodule(stage["module"]) for stage in getattr(info, "info", info)]
    except AttributeError:  # a few of timm's networks name layers that only their feature extractors have
        return []


def _pool(layer: nn.Module, inputs: Any, output: Any) -> None:
    if _POOLED.features is None:
        return
    output = output if isinstance(output, Tensor) else output[0]
    if output.ndim == 4:
        channels_last = output.shape[1] == output.shape[2] != output.shape[3]
        tokens = output.flatten(1, 2) if channels_last else output.flatten(2).transpose(1, 2)
    else:
        tokens = layer_norm(output, output.shape[-1:], eps=1e-6)
    has_class_token = output.ndim == 3 and math.isqrt(tokens.shape[1]) ** 2 != tokens.shape[1]
    patches = tokens[:, int(has_class_token) :]
    mean = patches.mean(dim=1)
    spread = ((patches - mean[:, None]).square().mean(dim=1) + 1e-12).sqrt()
    _POOLED.features.append(torch.cat([tokens[:, 0] if has_class_token else mean, spread], dim=1))
