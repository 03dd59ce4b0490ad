"""Every image's nearest neighbours by cosine, without a matrix of all pairs."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import evenly_spaced
from augwise.embeddings.chunks import rows_of
from augwise.evaluation.knn import nearest

_MOST_EXACT = 20_000
_CELLS_SEARCHED, _IMAGES_PER_CENTRE = 12, 30


def nearest_neighbours(features: Tensor, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The cosines [image, count] and the neighbours [image, count], nearest first. No image is its own neighbour."""
    wanted = min(count + 1, len(features))
    exact = len(features) <= _MOST_EXACT
    cosines, rows = nearest(features, features, wanted) if exact else _nearest_by_cells(features, wanted, seed)
    # Among equal images, an image need not come first in its own list, nor be in it at all.
    others = (rows == torch.arange(len(rows))[:, None]).byte().argsort(dim=1, stable=True)[:, :-1]
    return cosines.gather(1, others).numpy(), rows.gather(1, others).numpy()


def kmeans_centres(unit: np.ndarray, count: int, seed: int, starts: int = 1) -> Tensor:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # there are few distinct images
        kmeans = KMeans(count, n_init=starts, max_iter=30, random_state=seed % 2**32).fit(unit)
    return torch.from_numpy(kmeans.cluster_centers_)


def _nearest_by_cells(features: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """An inverted file: k-means cuts the images into cells, and each image is sought in the cells nearest to it."""
    cells = math.isqrt(len(features))
    sample = normalize(features[evenly_spaced(np.arange(len(features)), _IMAGES_PER_CENTRE * cells)])
    searched = nearest(features, kmeans_centres(sample.numpy(), cells, seed), min(cells, _CELLS_SEARCHED))[1].numpy()
    cosines, rows = torch.full((len(features), count), -torch.inf), torch.zeros(len(features), count, dtype=torch.int64)
    for cell in np.unique(searched[:, 0]):
        members, queries = np.flatnonzero(searched[:, 0] == cell), np.flatnonzero((searched == cell).any(axis=1))
        closeness, found = nearest(rows_of(features, queries), rows_of(features, members), min(count, len(members)))
        cosines[queries], best = torch.cat([cosines[queries], closeness], dim=1).topk(count)
        rows[queries] = torch.cat([rows[queries], torch.from_numpy(members)[found]], dim=1).gather(1, best)
    if len(lonely := cosines[:, -1].isinf().nonzero()[:, 0]):  # their cells hold too few images
        cosines[lonely], rows[lonely] = nearest(features[lonely], features, count)
    return cosines, rows
