"""Whitening by the differences between neighbours.

Neighbours mostly share a class, and differ in pose, lighting and noise. So a direction is scaled down by as much as
neighbours differ along it (locality preserving projections, He and Niyogi 2003).
"""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import embedding_bag

from augwise.numerics import whitening

# Added to every direction's variance, as a share of their mean, so that none is stretched without bound.
_SHRINKAGE = 1.0
# Neighbours that are exact copies do not differ at all. Their variance is taken to be this share of the images'.
_LEAST_VARIANCE = 1e-3


def neighbour_whitening(points: Tensor, neighbours: Tensor, moves: Tensor | None = None) -> Tensor:
    """[feature, feature]: in `points @ whitening`, neighbours differ about equally in every direction.

    `neighbours` [image, k] are rows of `points`. `moves` [pair, feature] are more differences that should not count,
    such as those between an image and its view. The columns are orthogonal, and the most stretched comes first.
    """
    covariance = _covariance_of_differences(points, neighbours)
    least = _LEAST_VARIANCE * points.var(dim=0, correction=0).mean()
    floor = _SHRINKAGE * covariance.diagonal().mean().maximum(least) + 1e-12
    if moves is not None:
        covariance = covariance + moves.T @ moves / len(moves)
    return whitening(covariance, floor)


def mean_of_neighbours(points: Tensor, neighbours: Tensor) -> Tensor:
    """[image, feature]"""
    return embedding_bag(neighbours, points, mode="mean")


def _covariance_of_differences(points: Tensor, neighbours: Tensor) -> Tensor:
    """The mean of (a - b)(a - b)ᵀ over all pairs, multiplied out so that no difference has to be held in memory."""
    points = points - points.mean(dim=0)
    as_neighbour = neighbours.flatten().bincount(minlength=len(points)) / neighbours.shape[1]
    squares = (points * (1 + as_neighbour[:, None])).T @ points
    products = points.T @ mean_of_neighbours(points, neighbours)
    return (squares - products - products.T) / len(points)
