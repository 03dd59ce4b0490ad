"""Weighted k nearest neighbours by cosine similarity (Wu et al. 2018)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.neighbours import nearest
from augwise.device import CPU
from augwise.embeddings.chunks import ROWS

_TEMPERATURE = 0.1


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int, device: torch.device = CPU) -> Tensor:
    cosines, rows = nearest(queries, bank, k, device)
    votes = cosines.new_zeros(len(queries), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[rows], (cosines / _TEMPERATURE).exp()).argmax(dim=1)


def nearest_centre(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """A centre is the mean of a class's unit embeddings, not normalised again."""
    counts = labels.bincount()
    centres = bank.new_zeros(len(counts), bank.shape[1])
    for part, codes in zip(bank.split(ROWS), labels.split(ROWS), strict=True):
        centres.index_add_(0, codes, normalize(part))
    distances = (torch.cdist(normalize(part), centres / counts.clamp(min=1)[:, None]) for part in queries.split(ROWS))
    return torch.cat([part.masked_fill(counts == 0, torch.inf).argmin(dim=1) for part in distances])
