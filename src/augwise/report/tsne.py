"""Exact t-SNE (van der Maaten and Hinton 2008) for the thousand or so points of a map.

It is these few lines, so that scikit-learn need not be installed for one picture.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

_PERPLEXITY = 30.0
_ITERATIONS, _EXAGGERATED_ITERATIONS, _EXAGGERATION = 350, 80, 8.0


def tsne(features: Tensor) -> np.ndarray:
    """[point, 2] within 0..1, from cosine distances. It starts from the principal axes, so it needs no seed."""
    unit = normalize(features)
    affinities = _affinities(2 - 2 * unit @ unit.T)
    left, singular, _ = torch.linalg.svd(unit - unit.mean(dim=0), full_matrices=False)
    points = pad(left * singular, (0, 2))[:, :2]
    points = 1e-2 * points / points.std().clamp(min=1e-12)
    velocity = torch.zeros_like(points)
    for iteration in range(_ITERATIONS):
        exaggeration = _EXAGGERATION if iteration < _EXAGGERATED_ITERATIONS else 1.0
        closeness = torch.cdist(points, points).square_().add_(1).reciprocal_().fill_diagonal_(0)
        pulls = torch.add(closeness / -closeness.sum(), affinities, alpha=exaggeration).mul_(closeness)
        gradient = pulls.sum(dim=1, keepdim=True) * points - pulls @ points
        velocity = 0.8 * velocity - len(points) / exaggeration * gradient
        points = points + velocity
    points = points - points.amin(dim=0)
    return (points / points.amax(dim=0).clamp(min=1e-12)).numpy()


def _affinities(distances: Tensor) -> Tensor:
    """Bisect each point's precision until it has the wanted number of effective neighbours."""
    count = len(distances)
    entropy = math.log(max(1.0, min(_PERPLEXITY, (count - 1) / 3)))
    distances = distances.fill_diagonal_(math.inf)
    log_precision, step = torch.full((count, 1), 4.0), 4.0
    for _ in range(14):
        neighbours = (-distances * log_precision.exp()).softmax(dim=1)
        log_precision += step * (torch.special.entr(neighbours).sum(dim=1, keepdim=True) - entropy).sign()
        step /= 2
    return (neighbours + neighbours.T) / (2 * count)
