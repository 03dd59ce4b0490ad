"""Cluster embeddings by k-means, and choose the number of clusters."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.neighbours import kmeans_centres, nearest

_CLUSTER_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24)
_IMAGES_PER_CLUSTER = 5  # at least, on average
_IMAGES_TO_CLUSTER = 4000  # the silhouette needs all their distances
_DIMENSIONS_TO_COUNT = 50  # principal components, which make the trial of each count quick
# Unless clusters stand this clearly apart, the silhouette favours two or three, which show little.
_CLEAR_SILHOUETTE = 0.5
# Then the most clusters that reach this share of the best silhouette are taken.
_NEARLY_AS_GOOD = 0.7


def find_clusters(features: Tensor, seed: int) -> list[np.ndarray]:
    """By k-means on the unit embeddings. The largest cluster comes first, and in each the image nearest its centre."""
    sampled = np.random.default_rng(seed % 2**32).permutation(len(features))[:_IMAGES_TO_CLUSTER]
    unit = normalize(features[sampled]).numpy()
    centres = kmeans_centres(unit, _cluster_count(unit, seed), seed, starts=3)
    cosines, homes = (found[:, 0].numpy() for found in nearest(features, centres, 1))
    ranking = np.argsort(-cosines, kind="stable")
    return sorted((ranking[homes[ranking] == home] for home in np.unique(homes)), key=len, reverse=True)


def _cluster_count(unit: np.ndarray, seed: int) -> int:
    from sklearn.decomposition import PCA
    from sklearn.metrics import pairwise_distances, pairwise_distances_argmin, silhouette_score

    most = min(len(unit) // _IMAGES_PER_CLUSTER, len(np.unique(unit.round(4), axis=0)))
    if most < 2:
        return 1
    reduced = PCA(min(_DIMENSIONS_TO_COUNT, *unit.shape), random_state=0).fit_transform(unit)
    distances, scores = pairwise_distances(reduced), {}
    for count in (count for count in _CLUSTER_COUNTS if count <= most):
        homes = pairwise_distances_argmin(reduced, kmeans_centres(reduced, count, seed).numpy())
        scores[count] = silhouette_score(distances, homes, metric="precomputed")
    best = max(scores.values())
    least = _NEARLY_AS_GOOD * best if 0 < best < _CLEAR_SILHOUETTE else best
    return max(count for count, score in scores.items() if score >= least)
