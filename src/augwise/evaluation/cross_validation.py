"""The neighbour probes from few labels, on the same folds as the classifier."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import assign_folds, splits_of
from augwise.evaluation.knn import knn_predict, nearest_centre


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
