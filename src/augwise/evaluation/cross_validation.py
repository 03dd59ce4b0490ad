"""Scores from few labels: repeated, stratified cross-validation that keeps each group in one fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers import metrics
from augwise.classifiers.intervals import Estimate
from augwise.classifiers.linear import LinearProbe, few_label_probe
from augwise.classifiers.metrics import Bounded
from augwise.data.splits import FEW_LABELS, folds
from augwise.evaluation.knn import knn_predict, nearest_centre

_FOLDS, _REPEATS = 5, 3
# The inverse of scikit-learn's C. It is fixed, since few labels cannot both choose it and be scored.
_REGULARISATION = 10.0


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
    # [image, repeat, class], if the probe to score is not `untuned_probe`. See `held_out`.
    given_logits: Tensor | None = None
    repeats: int = _REPEATS  # where labels are few
    _predictions: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def fold_count(self) -> int:
        return min(_FOLDS, len(self.codes) if self.group_ids is None else len(np.unique(self.group_ids)))

    @cached_property
    def assignments(self) -> np.ndarray:
        """[repeat, image]"""
        repeats = self.repeats if len(self.codes) < FEW_LABELS else 1
        return np.stack([folds(self.codes.numpy(), self.group_ids, self.fold_count, seed) for seed in range(repeats)])

    def _rounds(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The repeat, the images that are held out, and the others."""
        for repeat, assignment in enumerate(self.assignments):
            for fold in np.unique(assignment):
                yield repeat, np.flatnonzero(assignment == fold), np.flatnonzero(assignment != fold)

    def held_out(self, fit: Callable[[np.ndarray], LinearProbe]) -> Tensor:
        """[image, repeat, output], from probes that `fit` makes of the other images' rows."""
        logits = torch.empty(0)
        for repeat, held, kept in self._rounds():
            found = fit(kept).logits(self.features[held])
            if not len(logits):
                logits = torch.zeros(len(self.codes), len(self.assignments), found.shape[1])
            logits[held, repeat] = found
        return logits

    @cached_property
    def logits(self) -> Tensor:
        """[image, repeat, class]"""
        if self.given_logits is not None:
            return self.given_logits
        classes = len(self.classes)
        return self.held_out(
            lambda kept: untuned_probe(self.features[kept], self.codes[kept], classes, self.recorrelation)
        )

    def predictions(self, protocol: str, k: int = 20) -> Tensor:
        """[image, repeat]"""
        if (protocol, k) not in self._predictions:
            self._predictions[protocol, k] = self._predict(protocol, k)
        return self._predictions[protocol, k]

    def _predict(self, protocol: str, k: int) -> Tensor:
        if protocol == "linear":
            return self.logits.argmax(dim=2)
        found = torch.zeros(len(self.codes), len(self.assignments), dtype=torch.int64)
        for repeat, held, kept in self._rounds():
            bank, codes, queries = self.features[kept], self.codes[kept], self.features[held]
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
            self._add_scores_by_class(result)
        return result

    def _add_scores_by_class(self, result: CrossValidation) -> None:
        from sklearn.metrics import confusion_matrix

        truth, said = self.codes.numpy(), self.predictions("linear").T.numpy()
        weights = metrics.bootstrap_weights(np.arange(len(truth)) if self.group_ids is None else self.group_ids)
        result.balanced_accuracy = Bounded.of(
            np.mean([metrics.balanced_accuracy(each, truth, weights) for each in said], axis=0)
        )
        matrices = [confusion_matrix(truth, each, labels=range(len(self.classes))) for each in said]
        result.confusion = np.mean(matrices, axis=0).round(2).tolist()
        if len(present := np.unique(truth)) > 1:
            repeats = (logits.log_softmax(dim=1)[:, present].numpy() for logits in self.logits.unbind(dim=1))
            areas = [metrics.auroc(each, truth[:, None] == present, weights) for each in repeats]
            result.auroc = Bounded.of(np.mean(areas, axis=0))
