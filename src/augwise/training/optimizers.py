"""The optimisers, and the schedule of their rates."""

from __future__ import annotations

import math

from torch import nn, optim

from augwise.training.muon import Muon

_WARM_UP, _DROPS = 0.05, (0.6, 0.8)
# Muon's rate is for whole matrices. Biases and norms follow AdamW, at this share of it.
_VECTOR_RATE = 0.08


def build_optimizers(name: str, module: nn.Module, lr: float, weight_decay: float) -> list[optim.Optimizer]:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # Biases, norms and a transformer's tokens are no weight matrices, and are not decayed.
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    weights = {id(layer.weight) for layer in layers}
    matrices = [parameter for parameter in trained if id(parameter) in weights]
    vectors = [parameter for parameter in trained if id(parameter) not in weights]
    if name == "muon":
        return [Muon(matrices, lr, weight_decay), optim.AdamW(vectors, lr * _VECTOR_RATE, weight_decay=0, fused=True)]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    if name == "adamw":
        return [optim.AdamW(groups, lr, fused=True)]
    if name == "sgd":
        return [optim.SGD(groups, lr, momentum=0.9)]
    from timm.optim import Lars  # timm takes seconds to import

    return [Lars(groups, lr, momentum=0.9)]


def lr_factor(step: int, steps: int, schedule: str = "cosine") -> float:
    """A linear warm-up, then a half cosine down to zero, or two drops to a tenth."""
    warm_up = math.ceil(_WARM_UP * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    if schedule == "drops":
        return 0.1 ** sum(step >= share * steps for share in _DROPS)
    return 0.5 * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up)))
