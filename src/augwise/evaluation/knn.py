"""Weighted k nearest neighbours by cosine similarity (Wu et al. 2018)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

_TEMPERATURE = 0.1
_SIMILARITIES_AT_ONCE = 1 << 24


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines [query, k] and the rows of `bank` [query, k], nearest first."""
    bank = normalize(bank)
    parts = [(part @ bank.T).topk(k) for part in normalize(queries).split(max(1, _SIMILARITIES_AT_ONCE // len(bank)))]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int) -> Tensor:
    cosines, rows = nearest(queries, bank, k)
    votes = cosines.new_zeros(len(queries), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[rows], (cosines / _TEMPERATURE).exp()).argmax(dim=1)
