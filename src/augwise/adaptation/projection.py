"""Contrastive learning of a linear map, in closed form, with nearest neighbours as the positive pairs.

Neighbours mostly share a class, and differ in pose, lighting and noise. So a direction is scaled down by as much as
neighbours differ along it (locality preserving projections, He and Niyogi 2003).
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.embeddings.neighbours import nearest
from augwise.models.backbones.joined import Projection

NEIGHBOURS = 5
# A component with more than this share of the variance is damped, or it alone would choose the neighbours.
_BROAD_SHARE = 0.01
# No direction is stretched more than one whose neighbours differ by this share of the mean.
_FLOOR = 1.0


@dataclass(frozen=True)
class Components:
    """The leading principal components of standardised features."""

    centre: Tensor
    axes: Tensor  # [feature, component]
    scores: Tensor  # [image, component]

    @classmethod
    def of(cls, features: Tensor, count: int) -> Components:
        centre, scale = features.mean(dim=0), features.std(dim=0, correction=0)
        scale = torch.where(scale > 1e-6 * centre.abs().clamp(min=1e-3), scale, torch.inf)  # constant features go
        standard = (features - centre) / scale
        count = max(1, min(count, len(features) // 2, features.shape[1]))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            axes = torch.svd_lowrank(standard, min(count + 16, *standard.shape), niter=3)[2][:, :count]
        return cls(centre, axes / scale[:, None], standard @ axes)

    def evened(self) -> Tensor:
        """Unit embeddings in which to look for the first neighbours."""
        variances = self.scores.var(dim=0, correction=0)
        return normalize(self.scores * (1 + variances / (_BROAD_SHARE * variances.sum() + 1e-12)).rsqrt())

    def projection(self, neighbours: Tensor, weight: float = 1.0) -> Projection:
        """`neighbours` [image, k] are rows of the same images."""
        differences = (self.scores[:, None] - self.scores[neighbours]).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(differences.T @ differences / len(differences))
        scales = (variances.clamp(min=0) + _FLOOR * variances.mean() + 1e-12).rsqrt()
        return Projection(self.centre, self.axes @ (directions * scales).float(), weight)


def neighbours_of(embeddings: Tensor, count: int = NEIGHBOURS) -> Tensor:
    """[image, neighbour]: the rows of the nearest other images."""
    return nearest(embeddings, embeddings, min(count + 1, len(embeddings)))[1][:, 1:]
