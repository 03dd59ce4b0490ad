"""What the usual patches of some images look like."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor

from augwise.models.patches import PatchDistances

_MOST_PATCHES = 24_000
_PATCHES_PER_CENTRE = 32
_KMEANS_STEPS = 6
# The variance that is added in every direction, as a share of the mean variance. Without it, noise counts too much.
_RIDGE = 1.0
# Keeps a division finite where all patches are the same.
_TINY = 1e-6


def fit_distances(patches: Tensor, rows: np.ndarray, most_centres: int) -> PatchDistances:
    """k-means on the patches of the images in `rows`, and one covariance for all the clusters."""
    per_image = patches.shape[1] * patches.shape[2]
    drawn = np.random.RandomState(0).permutation(len(rows) * per_image)[:_MOST_PATCHES]  # a frozen generator
    owners = rows[drawn // per_image]
    points = patches.flatten(1, 2)[owners, drawn % per_image]
    mean = points.mean(dim=0)
    points -= mean

    centres = _centres(points, owners, min(most_centres, len(points) // _PATCHES_PER_CENTRE))
    deviations = points - centres[torch.cdist(points, centres).argmin(dim=1)]
    variances, axes = torch.linalg.eigh((deviations.T @ deviations).double() / len(points))
    ridge = _RIDGE * variances.mean() + _TINY / len(variances)
    whitening = (axes / (variances.clamp(min=0) + ridge).sqrt()).float().contiguous()
    return PatchDistances(mean, whitening, centres @ whitening)


def _centres(points: Tensor, owners: np.ndarray, count: int) -> Tensor:
    """Of points whose mean is 0. A cluster from one image alone is dropped: it would give that image away."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    origin = torch.zeros(1, points.shape[1])
    if count <= 1:
        return origin
    kmeans = KMeans(count, init="random", n_init=1, max_iter=_KMEANS_STEPS, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # there are few distinct patches
        clusters = kmeans.fit_predict(points.numpy())
    pairs = np.unique(np.stack([clusters, owners]), axis=1)
    shared = np.bincount(pairs[0], minlength=count) > 1
    return torch.from_numpy(kmeans.cluster_centers_[shared]) if shared.any() else origin
