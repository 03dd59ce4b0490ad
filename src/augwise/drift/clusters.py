"""Summaries of many rows that give away no single one: clusters, and the directions in which their members vary."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from augwise.numerics import leading_axes

# The clusters only have to cover the rows, so k-means need not converge.
_KMEANS_ROUNDS = 8
# A smaller cluster is dissolved, since its mean would be nearly one image's own embedding.
_SMALLEST_CLUSTER = 5
# More axes than this gained nothing, and each is as long as an embedding.
_MOST_AXES = 64
# With fewer rows for each axis, the axes would fit single images.
_ROWS_PER_AXIS = 4
# Keeps a division finite where all rows are the same.
TINY = 1e-8


def clusters_of(rows: Tensor, count: int) -> Tensor:
    """[cluster, row]: weights that average each k-means cluster. There are at most `count`, and at least one."""
    if count <= 1:
        return torch.full((1, len(rows)), 1 / len(rows))
    distances = _distances_to_kmeans(rows - rows.mean(dim=0), count)
    sizes = distances.argmin(dim=1).bincount(minlength=count)
    large = sizes >= min(_SMALLEST_CLUSTER, int(sizes.max()))
    members = one_hot(distances[:, large].argmin(dim=1)).T.float()
    return members / members.sum(dim=1, keepdim=True)


def _distances_to_kmeans(rows: Tensor, count: int) -> Tensor:
    """[row, centre], squared and less the row's own square. scikit-learn takes longer to import than this to run."""
    centres = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]

    def distances() -> Tensor:
        return torch.addmm(centres.square().sum(dim=1), rows, centres.T, alpha=-2)

    for _ in range(_KMEANS_ROUNDS):
        nearest = torch.from_numpy(distances().numpy().argmin(axis=1))  # several times as quick as torch's
        sizes = nearest.bincount(minlength=count)[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, nearest, rows) / sizes, centres)
    return distances()


def off_centre(rows: Tensor, clusters: Tensor) -> Tensor:
    """Each row less the mean of its cluster."""
    return rows - (clusters @ rows)[clusters.argmax(dim=0)]


class Whitening(nn.Module):
    """Shrinks the directions in which ordinary images vary most, so that lengths become Mahalanobis distances.

    The covariance is that of probabilistic PCA: a few axes, and one variance for all other directions.
    """

    axes: Tensor  # [axis, feature]
    factors: Tensor  # [axis]

    def __init__(self, axes: Tensor, factors: Tensor) -> None:
        super().__init__()
        self.register_buffer("axes", axes)
        self.register_buffer("factors", factors)

    @classmethod
    def fit(cls, deviations: Tensor) -> Whitening:
        rows, features = deviations.shape
        count = max(1, min(_MOST_AXES, rows // _ROWS_PER_AXIS, features - 1))
        # One round of the decomposition will do, since the last axes are shrunk little.
        lengths, axes = leading_axes(deviations, count, rounds=1)
        variances = lengths.square() / rows
        total = deviations.square().sum() / rows
        others = (total - variances.sum()).clamp(min=0) / max(1, features - count)
        # Without this ridge, a direction that few images happen to lack would count for too much.
        ridge = total / features + TINY
        return cls(axes.T.contiguous(), ((others + ridge) / (variances + ridge)).sqrt())

    def forward(self, rows: Tensor) -> Tensor:
        return rows + ((rows @ self.axes.T) * (self.factors - 1)) @ self.axes
