"""Weighted k nearest neighbours by cosine (Wu et al. 2018) and the nearest class centre, also cross-validated."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.classifiers.cross_validation import assign_folds, splits_of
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


@dataclass
class Folded:
    """Labelled images, each predicted from those of the other folds."""

    features: Tensor
    codes: Tensor
    group_ids: np.ndarray | None
    _predictions: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def assignments(self) -> np.ndarray:
        """[repeat, image]"""
        return assign_folds(self.codes.numpy(), self.group_ids)

    def predictions(self, protocol: str, k: int = 20) -> Tensor:
        """[image, repeat], by "knn" or "centers"."""
        if (protocol, k) not in self._predictions:
            self._predictions[protocol, k] = self._predict(protocol, k)
        return self._predictions[protocol, k]

    def _predict(self, protocol: str, k: int) -> Tensor:
        found = torch.zeros(len(self.codes), len(self.assignments), dtype=torch.int64)
        for repeat, held, kept in splits_of(self.assignments):
            bank = self.features[kept]
            if protocol == "knn":
                found[held, repeat] = knn_predict(bank, self.codes[kept], self.features[held], min(k, len(bank)))
            else:
                found[held, repeat] = nearest_centre(bank, self.codes[kept], self.features[held])
        return found
