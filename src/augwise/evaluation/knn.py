"""Weighted k nearest neighbours by cosine similarity (Wu et al. 2018)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.device import CPU
from augwise.embeddings.chunks import ROWS

_TEMPERATURE, _QUERIES_AT_ONCE = 0.1, 1024


def nearest(queries: Tensor, bank: Tensor, k: int, device: torch.device = CPU) -> tuple[Tensor, Tensor]:
    """The cosines [query, k] and the rows of `bank` [query, k], nearest first. Chunks are compared on the device."""
    cosines, rows = queries.new_full((len(queries), k), -torch.inf), torch.zeros(len(queries), k, dtype=torch.int64)
    for first in range(0, len(bank), ROWS):
        known = normalize(bank[first : first + ROWS].to(device))
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            part = slice(start, start + _QUERIES_AT_ONCE)
            found, among = (normalize(queries[part].to(device)) @ known.T).topk(min(k, len(known)))
            cosines[part], order = torch.cat([cosines[part], found.cpu()], dim=1).topk(k)
            rows[part] = torch.cat([rows[part], first + among.cpu()], dim=1).gather(1, order)
    return cosines, rows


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
