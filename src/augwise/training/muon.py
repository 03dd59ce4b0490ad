"""Muon (Jordan et al. 2024): momentum whose update is made nearly orthogonal.

torch's own takes no convolution kernels, and computes in bfloat16, which most CPUs emulate slowly.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4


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


class Muon(torch.optim.Optimizer):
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
