"""Nearest neighbours by cosine similarity, without a matrix of all pairs."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import evenly_spaced
from augwise.device import CPU

_BANK_AT_ONCE = 8192
_QUERIES_AT_ONCE = 1024  # with a chunk of the bank, their cosines take 32 MB
_MOST_EXACT = 20_000  # above this many images, comparing all pairs takes minutes
_CELLS_SEARCHED = 12  # of the approximate search: more find more true neighbours, and take longer
_IMAGES_PER_CENTRE = 30  # enough to place the centre of a cell


def nearest(
    queries: Tensor,
    bank: Tensor,
    k: int,
    device: torch.device = CPU,
    groups: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[Tensor, Tensor]:
    """The cosines [query, k] and the rows of `bank` [query, k], nearest first.

    `groups` holds an integer for each query and one for each row of the bank. Rows of a query's own group are left
    out. Where fewer than `k` rows remain, the last cosines are -inf.
    """
    cosines = queries.new_full((len(queries), k), -torch.inf)
    rows = torch.zeros(len(queries), k, dtype=torch.int64)
    for first in range(0, len(bank), _BANK_AT_ONCE):
        chunk = slice(first, first + _BANK_AT_ONCE)
        known = normalize(bank[chunk].to(device))
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            similarities = normalize(queries[part].to(device)) @ known.T
            if groups is not None:
                same_group = torch.from_numpy(groups[0][part, None] == groups[1][None, chunk])
                similarities.masked_fill_(same_group.to(device), -torch.inf)
            found, among = similarities.topk(min(k, len(known)))
            cosines[part], rows[part] = _merge(cosines[part], rows[part], found.cpu(), first + among.cpu())
    return cosines, rows


def nearest_others(features: Tensor, k: int, groups: np.ndarray | None = None, seed: int = 0) -> tuple[Tensor, Tensor]:
    """For each image, the cosines and rows of the `k` nearest others, or of all others if there are fewer.

    With `groups` [image], an image's own group is left out too: it would show the patient or the scene, not the class.
    Where too few images remain, the last cosines are -inf and their rows are the image's own.
    Above 20,000 images the search is approximate, and `seed` fixes it.
    """
    k = min(k, len(features) - 1)
    groups = np.arange(len(features)) if groups is None else np.asarray(groups)
    if len(features) <= _MOST_EXACT:
        cosines, rows = nearest(features, features, k, groups=(groups, groups))
    else:
        cosines, rows = _nearest_by_cells(features, k, groups, seed)
    own = torch.arange(len(features))[:, None]
    return cosines, torch.where(cosines.isinf(), own, rows)


def kmeans_centres(unit: np.ndarray, count: int, seed: int, starts: int = 1) -> Tensor:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # there are few distinct images
        kmeans = KMeans(count, n_init=starts, max_iter=30, random_state=seed % 2**32).fit(unit)
    return torch.from_numpy(kmeans.cluster_centers_)


def _nearest_by_cells(features: Tensor, k: int, groups: np.ndarray, seed: int) -> tuple[Tensor, Tensor]:
    """An inverted file: k-means cuts the images into cells, and each image is sought in the cells nearest to it."""
    cells = math.isqrt(len(features))
    sample = normalize(features[evenly_spaced(np.arange(len(features)), _IMAGES_PER_CENTRE * cells)])
    centres = kmeans_centres(sample.numpy(), cells, seed)
    searched = nearest(features, centres, min(cells, _CELLS_SEARCHED))[1].numpy()

    cosines = torch.full((len(features), k), -torch.inf)
    rows = torch.zeros(len(features), k, dtype=torch.int64)
    for cell in np.unique(searched[:, 0]):
        members = np.flatnonzero(searched[:, 0] == cell)
        queries = np.flatnonzero((searched == cell).any(axis=1))
        own_groups = (groups[queries], groups[members])
        found, among = nearest(features[queries], features[members], k, groups=own_groups)
        found_rows = torch.from_numpy(members)[among]
        cosines[queries], rows[queries] = _merge(cosines[queries], rows[queries], found, found_rows)

    lonely = np.flatnonzero(cosines[:, -1].isinf().numpy())  # their cells hold too few images
    if len(lonely):
        cosines[lonely], rows[lonely] = nearest(features[lonely], features, k, groups=(groups[lonely], groups))
    return cosines, rows


def _merge(cosines: Tensor, rows: Tensor, more_cosines: Tensor, more_rows: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest of both lists, as many as the first holds."""
    best, order = torch.cat([cosines, more_cosines], dim=1).topk(cosines.shape[1])
    return best, torch.cat([rows, more_rows], dim=1).gather(1, order)
