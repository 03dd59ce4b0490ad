"""Scores from few labels: repeated, stratified cross-validation that keeps each group in one fold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.data.splits import FEW_LABELS, folds
from augwise.evaluation import metrics
from augwise.evaluation.intervals import Estimate
from augwise.evaluation.knn import knn_predict, nearest_centre
from augwise.evaluation.linear import LinearProbe, few_label_probe

_FOLDS, _REPEATS = 5, 3
# The inverse of scikit-learn's C. It is fixed, since few labels cannot both choose it and be scored.
_REGULARISATION = 10.0


class Bounded(BaseModel):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: np.ndarray) -> Bounded:
        """From the sample's own value, then the bootstrap's."""
        low, high = np.percentile(draws[1:], (2.5, 97.5))
        return cls(value=draws[0], low=low, high=high)


class CrossValidation(BaseModel):
    """Means over the repeats. All but `accuracy` are of the linear probe."""

    images: int
    groups: int | None = None
    folds: int
    repeats: int
    accuracy: dict[str, Estimate]  # by protocol
    balanced_accuracy: Bounded | None = None
    auroc: Bounded | None = None
    classes: list[str]
    confusion: list[list[float]] = []  # [true class, predicted class]


def untuned_probe(features: Tensor, codes: Tensor, classes: int, recorrelation: Tensor | None = None) -> LinearProbe:
    recorrelation = recorrelation if len(codes) < FEW_LABELS else None
    return few_label_probe(features, codes, _REGULARISATION / len(codes), classes, recorrelation)


@dataclass
class Folded:
    """Labelled images, each predicted by probes that saw nothing of its group."""

    features: Tensor
    codes: Tensor
    group_ids: np.ndarray | None
    classes: Sequence[str]
    recorrelation: Tensor | None = None
    _predictions: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def fold_count(self) -> int:
        return min(_FOLDS, len(self.codes) if self.group_ids is None else len(np.unique(self.group_ids)))

    @cached_property
    def assignments(self) -> np.ndarray:
        """[repeat, image]"""
        repeats = _REPEATS if len(self.codes) < FEW_LABELS else 1
        return np.stack([folds(self.codes.numpy(), self.group_ids, self.fold_count, seed) for seed in range(repeats)])

    def _rounds(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """The repeat, which images are held out, and the others' features and classes."""
        for repeat, assignment in enumerate(self.assignments):
            for fold in np.unique(assignment):
                held = torch.from_numpy(assignment == fold)
                yield repeat, held, self.features[~held], self.codes[~held]

    @cached_property
    def logits(self) -> Tensor:
        """[image, repeat, class]"""
        logits = torch.zeros(len(self.codes), len(self.assignments), len(self.classes))
        for repeat, held, bank, codes in self._rounds():
            probe = untuned_probe(bank, codes, len(self.classes), self.recorrelation)
            logits[held, repeat] = probe.logits(self.features[held])
        return logits

    def predictions(self, protocol: str, k: int = 20) -> Tensor:
        """[image, repeat]"""
        if (protocol, k) not in self._predictions:
            self._predictions[protocol, k] = self._predict(protocol, k)
        return self._predictions[protocol, k]

    def _predict(self, protocol: str, k: int) -> Tensor:
        if protocol == "linear":
            return self.logits.argmax(dim=2)
        found = torch.zeros(len(self.codes), len(self.assignments), dtype=torch.int64)
        for repeat, held, bank, codes in self._rounds():
            queries = self.features[held]
            if protocol == "knn":
                found[held, repeat] = knn_predict(bank, codes, queries, min(k, len(bank)))
            else:
                found[held, repeat] = nearest_centre(bank, codes, queries)
        return found

    def summary(self, protocols: Sequence[str], k: int = 20) -> CrossValidation:
        result = CrossValidation(
            images=len(self.codes),
            groups=None if self.group_ids is None else len(np.unique(self.group_ids)),
            folds=self.fold_count,
            repeats=len(self.assignments),
            accuracy={
                each: Estimate.of(self.predictions(each, k) == self.codes[:, None], self.group_ids)
                for each in protocols
            },
            classes=list(self.classes),
        )
        if "linear" in protocols:
            truth, repeats = self.codes.numpy(), self.logits.double().softmax(dim=2).transpose(0, 1).numpy()
            weights = metrics.bootstrap_weights(np.arange(len(truth)) if self.group_ids is None else self.group_ids)
            balanced = [metrics.balanced_accuracy(each.argmax(axis=1), truth, weights) for each in repeats]
            result.balanced_accuracy = Bounded.of(np.mean(balanced, axis=0))
            result.auroc = Bounded.of(np.mean([metrics.auroc(each, truth, weights) for each in repeats], axis=0))
            matrices = [metrics.confusion(each.argmax(axis=1), truth, len(self.classes)) for each in repeats]
            result.confusion = np.mean(matrices, axis=0).round(2).tolist()
        return result
