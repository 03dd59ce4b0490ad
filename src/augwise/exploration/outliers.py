"""Rank images by how unusual their embeddings are, alone or as a small group."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.embeddings.chunks import ROWS

NEIGHBOURS = 20  # that are left out with an image, so that up to this many strays cannot vouch for each other
_LISTED_SHARE = 0.05
_FEWEST_LISTED = 12
_MOST_LISTED = 100
_NEIGHBOURHOODS_AT_ONCE = 512  # of 2,048 features, they take 170 MB


def rank_outliers(features: Tensor, neighbours: Tensor) -> np.ndarray:
    """The most unusual twentieth of the images, the most unusual first. `neighbours` is [image, neighbour].

    An image counts by the highest of three standardised scores:

    - its Mahalanobis distance from all images but its neighbours, which finds strays;
    - how many times that distance shrinks with its neighbours put back, which finds a foreign group that is tight;
    - how far its length is from its neighbours', since some encoders give a stray an odd length and a usual direction.
    """
    count = int(np.clip(_LISTED_SHARE * len(features), min(_FEWEST_LISTED, len(features) // 2), _MOST_LISTED))
    if count == 0:
        return np.zeros(0, np.int64)
    neighbours = neighbours[:, : min(NEIGHBOURS, max(2, len(features) // 5))]
    without_neighbours, with_neighbours = _left_out_distances(features, neighbours)
    lengths = features.norm(dim=1).double()
    odd_length = (lengths - lengths[neighbours].mean(dim=1)).abs()
    scores = [
        _standardised(without_neighbours),
        _standardised((without_neighbours / with_neighbours).log()),
        _standardised(odd_length, least_deviation=0.1 * float(lengths.mean())),
    ]
    return torch.stack(scores).amax(dim=0).argsort(descending=True, stable=True)[:count].numpy()


def _left_out_distances(features: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """[image] each: one plus the squared Mahalanobis distance, under a ridge, from the rest of the images.

    The rest lacks the image and its neighbours in the first, and only the image in the second. By Woodbury's identity
    both follow from the hat matrix of all the images, so nothing is fitted again.
    """
    mean = torch.stack([normalize(part).double().sum(dim=0) for part in features.split(ROWS)]).sum(0) / len(features)
    scatter = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for part in features.split(ROWS):
        centred = normalize(part) - mean
        scatter += centred.T @ centred
    ridge = scatter.trace() / len(features) + 1e-9
    factor = torch.linalg.cholesky(scatter + ridge * torch.eye(len(mean)))
    whitening = torch.linalg.inv(factor).T.float()
    whitened = torch.cat([(normalize(part) - mean.float()) @ whitening for part in features.split(ROWS)])

    neighbourhoods = torch.column_stack([torch.arange(len(features)), neighbours])
    without_neighbours, with_neighbours = [], []
    for rows in neighbourhoods.split(_NEIGHBOURHOODS_AT_ONCE):
        points = whitened[rows].double()
        residual = torch.eye(rows.shape[1]) - points @ points.mT
        without_neighbours.append(torch.linalg.inv(residual)[:, 0, 0])
        with_neighbours.append(1 / residual[:, 0, 0])
    return torch.cat(without_neighbours), torch.cat(with_neighbours)


def _standardised(scores: Tensor, least_deviation: float = 0) -> Tensor:
    return (scores - scores.mean()) / (scores.std().clamp(min=least_deviation) + 1e-6)
