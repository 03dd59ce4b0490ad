"""The optimisers, and the schedule of their learning rates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

_WARM_UP = 0.05  # of the steps
_DROPS = (0.6, 0.8)  # the shares of the steps after which LooC divides its rate by ten
# Muon's learning rate is for whole matrices. Biases and norms follow AdamW, at this share of it.
_VECTOR_LR_SHARE = 0.08
_DEPTHS = 12  # runs of parameters that share a rate, as many as a small transformer has blocks
_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of Jordan et al.
_ITERATIONS = 4  # the update need only be roughly orthogonal


def build_optimizers(
    name: str, module: nn.Module, lr: float, weight_decay: float, capturable: bool = False, first_lr_share: float = 1.0
) -> list[optim.Optimizer]:
    """If `capturable`, they may be given their rate as a tensor on the device, and then read nothing back.

    Towards the module's input the rate falls to `first_lr_share` of `lr`, which is layer-wise learning-rate decay.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # Biases, norms and a transformer's tokens are no weight matrices, and are not decayed.
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    weights = {id(layer.weight) for layer in layers}
    matrices = [parameter for parameter in trained if id(parameter) in weights]
    vectors = [parameter for parameter in trained if id(parameter) not in weights]
    if name == "muon":
        assert first_lr_share == 1
        return [
            Muon(matrices, lr, weight_decay),
            optim.AdamW(vectors, lr * _VECTOR_LR_SHARE, weight_decay=0, fused=True, capturable=capturable),
        ]
    depths = 1 if first_lr_share == 1 else _DEPTHS
    depth_of = {id(parameter): place * depths // len(trained) for place, parameter in enumerate(trained)}
    groups = [
        {
            "params": [parameter for parameter in parameters if depth_of[id(parameter)] == depth],
            "weight_decay": decay,
            "lr": lr * first_lr_share ** (1 - depth / (_DEPTHS - 1)),
        }
        for parameters, decay in ((matrices, weight_decay), (vectors, 0.0))
        for depth in range(depths)
    ]
    if name == "adamw":
        return [optim.AdamW(groups, lr, fused=True, capturable=capturable)]
    if name in ("sgd", "nesterov"):
        return [optim.SGD(groups, lr, momentum=_MOMENTUM, nesterov=name == "nesterov", fused=capturable or None)]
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
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        """Matrices of one shape, which share each launch."""
        for weight in weights:
            if weight not in self.state:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_mul_(momenta, _MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        # Input channels go last, as they lie in a channels-last kernel.
        directions = torch.stack(
            [each.movedim(1, -1) for each in torch._foreach_add(gradients, momenta, alpha=_MOMENTUM)]
        )
        updates = orthogonalise(directions.flatten(2)).to(directions.dtype)
        scale = max(1, updates.shape[1] / updates.shape[2]) ** 0.5
        updates = (updates * (lr * scale)).reshape(directions.shape).movedim(-1, 2)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_sub_(weights, updates.unbind())


def orthogonalise(matrices: Tensor) -> Tensor:
    """[matrix, row, column]: the same singular vectors, with all but the least singular values brought close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
