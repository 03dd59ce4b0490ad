"""Lay embeddings out on a plane, by scikit-learn's t-SNE (van der Maaten and Hinton 2008)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.neighbours import nearest

# A map has settled by then, and scikit-learn's defaults take four times as long.
_PERPLEXITY, _ITERATIONS, _ANGLE = 30.0, 400, 0.8
_MOST_FITTED, _ANCHORS = 4000, 5
# An anchor further than this share of the map from the nearest one lies on another island.
_SAME_ISLAND = 0.04


def tsne(features: Tensor) -> np.ndarray:
    """[point, 2] within 0..1, from cosine distances. Of many points a sample is fitted, and the others join it."""
    if len(features) <= _MOST_FITTED:
        return _fitted(features)
    random = np.random.default_rng(0)
    sample = random.choice(len(features), _MOST_FITTED, replace=False)
    fitted = _fitted(features[sample])
    anchors = fitted[nearest(features, features[sample], _ANCHORS)[1].numpy()]  # [point, anchor, 2]
    near = np.linalg.norm(anchors - anchors[:, :1], axis=2) < _SAME_ISLAND
    # Random weights keep points with the same anchors apart, so that each can be zoomed in on.
    weights = near * random.exponential(size=near.shape) / np.arange(1, _ANCHORS + 1)
    points = np.einsum("pa,pax->px", weights / weights.sum(axis=1, keepdims=True), anchors)
    points = (points + random.normal(0, 0.002, points.shape)).clip(0, 1)
    points[sample] = fitted
    return points


def _fitted(features: Tensor) -> np.ndarray:
    from sklearn.manifold import TSNE

    unit = normalize(features)
    if min(unit.shape) < 2 or torch.allclose(unit, unit[0], atol=1e-6):  # t-SNE starts from two principal axes
        return np.full((len(unit), 2), 0.5)
    perplexity = min(_PERPLEXITY, max(1, (len(unit) - 1) / 3))
    points = TSNE(perplexity=perplexity, max_iter=_ITERATIONS, angle=_ANGLE, random_state=0).fit_transform(unit.numpy())
    return (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-12)
