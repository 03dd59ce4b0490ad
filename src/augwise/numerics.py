"""The linear algebra that several packages share: principal axes, whitening and ridge regression.

Decompositions run in float64, since in float32 they can fail where many features are constant.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: the sum of squares along each axis, the least first, and the axes [feature, axis]."""
    if len(rows) >= rows.shape[1]:
        energies, axes = torch.linalg.eigh((rows.T @ rows).double())
        return energies.clamp(min=0), axes
    energies, mixtures = torch.linalg.eigh(rows.double() @ rows.double().T)
    spanning = energies >= 1e-12 * energies[-1]
    return energies[spanning], normalize(rows.double().T @ mixtures[:, spanning], dim=0)


def leading_axes(rows: Tensor, count: int, spare: int | None = None, rounds: int = 2) -> tuple[Tensor, Tensor]:
    """The `count` largest singular values, and their axes [feature, axis], by a randomised SVD with a fixed seed.

    It follows `spare` more axes than it returns, by default as many again.
    """
    followed = min(count + (count if spare is None else spare), *rows.shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, lengths, axes = torch.svd_lowrank(rows, followed, niter=rounds)
    return lengths[:count], axes[:, :count]


def whitening(covariance: Tensor, floor: float | Tensor, symmetric: bool = False) -> Tensor:
    """W [feature, feature], for which Wᵀ (covariance + floor I) W is the identity.

    The `floor` keeps a direction without variance from being stretched without bound. The columns are the principal
    axes, the most stretched first. If `symmetric`, they are turned back to the features' own axes (ZCA).
    """
    floor = torch.as_tensor(floor, dtype=torch.float64, device="cpu")
    variances, axes = torch.linalg.eigh(_with_ridge(covariance.cpu(), floor))
    matrix = axes * variances.maximum(floor).rsqrt()
    return (matrix @ axes.T if symmetric else matrix).to(covariance).contiguous()


def ridge(points: Tensor, targets: Tensor, penalty: float | Tensor, weights: Tensor | None = None) -> Tensor:
    """[feature, output]: it minimises the squared errors, each row's times its weight, plus `penalty` |W|²."""
    if weights is not None:
        points, targets = (each * weights.sqrt()[:, None] for each in (points, targets))
    if len(points) < points.shape[1]:  # then the dual problem is the smaller
        return points.T @ ridge_from_moments(points @ points.T, targets, penalty)
    return ridge_from_moments(points.T @ points, points.T @ targets, penalty)


def ridge_from_moments(gram: Tensor, moments: Tensor, penalty: float | Tensor) -> Tensor:
    """The same from XᵀX and XᵀY, which can be summed over batches. Each feature may have a `penalty` of its own."""
    return torch.linalg.solve(_with_ridge(gram, penalty), moments.double()).to(moments.dtype)


def left_out_errors(
    kernel: Tensor, targets: Tensor, penalty: float | Tensor, groups: np.ndarray | None = None
) -> Tensor:
    """[row, output]: the residuals of ridge regressions that each lack one row, or one group. They have a closed form.

    For weighted rows, `penalty` [row] is the penalty divided by each row's weight.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_with_ridge(kernel, penalty, kernel.dtype)))
    if groups is None:
        return inverse @ targets / inverse.diag()[:, None]
    together = torch.from_numpy(groups[:, None] == groups)
    return torch.linalg.solve(inverse * together, inverse @ targets)


def _with_ridge(matrix: Tensor, amount: float | Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    raised = matrix.to(dtype, copy=True)
    raised.diagonal().add_(amount)
    return raised
