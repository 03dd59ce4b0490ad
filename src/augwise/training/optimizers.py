"""The optimisers, and the schedule of their learning rates."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim

_WARM_UP = 0.05  # of the steps
_DROPS = (0.6, 0.8)  # the shares of the steps after which LooC divides its rate by ten
# Muon's learning rate is for whole matrices. Biases and norms follow AdamW, at this share of it.
_VECTOR_LR_SHARE = 0.08
_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of Jordan et al.
_ITERATIONS = 4  # the update need only be roughly orthogonal


def build_optimizers(name: str, module: nn.Module, lr: float, weight_decay: float) -> list[optim.Optimizer]:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # Biases, norms and a transformer's tokens are no weight matrices, and are not decayed.
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    weights = {id(layer.weight) for layer in layers}
    matrices = [parameter for parameter in trained if id(parameter) in weights]
    vectors = [parameter for parameter in trained if id(parameter) not in weights]
    if name == "muon":
        return [
            Muon(matrices, lr, weight_decay),
            optim.AdamW(vectors, lr * _VECTOR_LR_SHARE, weight_decay=0, fused=True),
        ]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    if name == "adamw":
        return [optim.AdamW(groups, lr, fused=True)]
    if name in ("sgd", "nesterov"):
        return [optim.SGD(groups, lr, momentum=_MOMENTUM, nesterov=name == "nesterov")]
    from timm.optim import Lars  # timm takes seconds to import

    return [Lars(groups, lr, momentum=_MOMENTUM)]


def lr_factor(step: int, steps: int, schedule: str = "cosine") -> float:
    """A linear warm-up, then a half cosine down to zero, or two drops to a tenth."""
    warm_up = math.ceil(_WARM_UP * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    if schedule == "drops":
        return 0.1 ** sum(step >= share * steps for share in _DROPS)
    return 0.5 * (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up)))


class Muon(optim.Optimizer):
    """Momentum whose update is made nearly orthogonal (Jordan et al. 2024).

    torch's own takes no convolution kernels, and always computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if weight not in self.state:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].mul_(_MOMENTUM).add_(weight.grad)
                # Input channels go last, so that a channels-last kernel flattens without a copy.
                direction = weight.grad.add(momentum, alpha=_MOMENTUM).movedim(1, -1)
                update = orthogonalise(direction.flatten(1))
                scale = max(1, update.shape[0] / update.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update.reshape(direction.shape).movedim(-1, 1), alpha=-group["lr"] * scale)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values brought close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
