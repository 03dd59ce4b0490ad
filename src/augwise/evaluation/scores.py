"""The probes of one label column on clean features, for an encoder and for an untrained baseline."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from augwise.classifiers.intervals import effective_count
from augwise.classifiers.linear import LinearProbe, LogisticProblem, choose_penalty
from augwise.data.imageset import Findings, Labels, evenly_spaced, target_of
from augwise.data.splits import FEW_LABELS, ProbeSplit
from augwise.device import CPU, with_float64
from augwise.embeddings.chunks import ROWS, rows_of
from augwise.evaluation.cross_validation import CrossValidation, Folded
from augwise.evaluation.knn import knn_predict, nearest_centre
from augwise.evaluation.multilabel import MultilabelScores, cross_validated_scores, multilabel_probe, multilabel_scores
from augwise.result import Result

_MOST_FOR_TUNING, _MOST_BYTES_ON_DEVICE = 50_000, 1 << 30
COLUMN_PROTOCOLS = ("knn", "linear", "centers")


class Accuracy(BaseModel):
    """Fractions of the test images. A protocol that was not run is None."""

    model_config = ConfigDict(frozen=True)

    knn: float | None = None
    linear: float | None = None
    centers: float | None = None
    # Both are the linear probe's.
    top5: float | None = None
    mean_per_class: float | None = None


class ColumnScores(Accuracy):
    untrained: Accuracy
    majority: float  # of always naming the commonest training class
    classes: int
    train_images: int
    test_images: int
    k: int | None = None
    # With groups: as how many independent images the scored ones count, in an interval.
    effective_images: float | None = None
    # Where labels are few. If the data has no test split of its own, the scores above are these, of all its labels.
    cross_validation: CrossValidation | None = None
    cross_validated: bool = False
    # Of a multi-label task, whose accuracies above are those of naming an image's exact set of findings.
    multilabel: MultilabelScores | None = None
    pretrained: bool = False  # the encoder is, so that `untrained` says little about it

    @property
    def evidence(self) -> float:
        return self.effective_images or self.test_images


class ScoredResult(Result, Accuracy):
    """`knn`, `linear` and the like, and `untrained`, repeat the scores of the first column, the target."""

    untrained: Accuracy | None = None
    columns: dict[str, ColumnScores]

    @staticmethod
    def score_fields(columns: dict[str, ColumnScores]) -> dict[str, Any]:
        target = target_of(columns)
        repeated = target.model_dump(include={"untrained", *Accuracy.model_fields}) if target else {}
        return {"columns": columns, **repeated}


class Task:
    """One encoder's features and one label column. The linear probe is fitted once, whoever asks for it."""

    def __init__(
        self,
        features: Tensor,
        labels: Labels,
        split: ProbeSplit,
        group_ids: np.ndarray | None = None,
        recorrelation: Tensor | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.features, self.codes, self.recorrelation = features, torch.from_numpy(labels.codes), recorrelation
        self.split, self.group_ids, self.device = split, group_ids, with_float64(device)
        self.truth, self.names, self.classes = self.codes[split.test], labels.classes, len(labels.classes)

    def group_ids_of(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self.group_ids is None else self.group_ids[indices]

    @cached_property
    def penalty(self) -> float:
        fit, tune = (evenly_spaced(part, _MOST_FOR_TUNING) for part in (self.split.tune_fit, self.split.tune))
        return choose_penalty(self._on_device(fit), self.codes[fit], self.features[tune], self.codes[tune])

    @cached_property
    def probe(self) -> LinearProbe:
        return LogisticProblem(self._on_device(self.split.fit), self.codes[self.split.fit]).solve(self.penalty)

    def _on_device(self, indices: np.ndarray) -> Tensor:
        """A probe passes over them hundreds of times, so they stay there if they are not too many."""
        features = rows_of(self.features, indices)
        return features.to(self.device) if features.nbytes <= _MOST_BYTES_ON_DEVICE else features

    @cached_property
    def folded(self) -> Folded | None:
        """Where labels are few: all of them but the user's own test images."""
        split = self.split
        everything = np.unique(np.concatenate([split.fit, split.tune, split.test]))
        pool = everything if split.held_out else np.setdiff1d(everything, split.test)
        folded = len(everything) < FEW_LABELS and Folded(
            self.features[pool], self.codes[pool], self.group_ids_of(pool), self.names, self.recorrelation
        )
        return folded if folded and folded.fold_count > 1 else None

    @property
    def cross_validated(self) -> bool:
        return self.split.held_out and self.folded is not None

    def scored_by_finding(self, findings: Findings) -> MultilabelScores:
        present, split = torch.from_numpy(findings.present), self.split
        if self.cross_validated:
            pool = np.unique(np.concatenate([split.fit, split.tune, split.test]))
            return cross_validated_scores(self.features[pool], present[pool], findings.classes, self.group_ids_of(pool))
        logits = multilabel_probe(rows_of(self.features, split.fit), present[split.fit]).logits(
            self.features[split.test]
        )
        return multilabel_scores(logits, present[split.test], findings.classes, self.group_ids_of(split.test))

    def share_right(self, predictions: Tensor) -> float:
        return int((predictions == self.truth).sum()) / len(self.truth)

    def scored(self, protocols: Sequence[str], k: int) -> tuple[Accuracy, float]:
        """With as how many independent images the least certain of them counts."""
        if self.cross_validated and self.folded:
            truth, group_ids = self.folded.codes[:, None], self.folded.group_ids
            guesses = {protocol: self.folded.predictions(protocol, k)[..., None] for protocol in protocols}
            if "linear" in protocols:
                guesses["linear"] = self.folded.logits.topk(min(5, self.classes)).indices
        else:
            truth, group_ids = self.truth[:, None], self.group_ids_of(self.split.test)
            guesses = {protocol: self._guesses(protocol, k)[:, None] for protocol in protocols}
        right = {protocol: ranked[..., 0] == truth for protocol, ranked in guesses.items()}
        found = {protocol: int(hits.sum()) / hits.numel() for protocol, hits in right.items()}
        if (ranked := guesses.get("linear")) is not None:
            found["mean_per_class"] = mean_per_class(ranked[..., 0].flatten(), truth.expand(ranked.shape[:2]).flatten())
            if len(self.codes[self.split.fit].unique()) > 5:
                found["top5"] = int((ranked == truth[..., None]).sum()) / ranked[..., 0].numel()
        return Accuracy(**found), min(effective_count(hits, group_ids) for hits in right.values())

    def _guesses(self, protocol: str, k: int) -> Tensor:
        """[test image, guess], the best first."""
        fit, queries = self.split.fit, rows_of(self.features, self.split.test)
        if protocol == "linear":
            logits = map(self.probe.logits, queries.split(ROWS))
            return torch.cat([part.topk(min(5, part.shape[1])).indices for part in logits])
        bank, labels = rows_of(self.features, fit), self.codes[fit]
        found = (
            knn_predict(bank, labels, queries, min(k, len(fit)), self.device)
            if protocol == "knn"
            else nearest_centre(bank, labels, queries)
        )
        return found[:, None]


def mean_per_class(predictions: Tensor, truth: Tensor) -> float:
    counts = truth.bincount()
    return float((truth.bincount((predictions == truth).double()) / counts)[counts > 0].mean())


def score_column(task: Task, untrained: Task, protocols: Sequence[str], k: int) -> ColumnScores:
    protocols, k = [each for each in COLUMN_PROTOCOLS if each in protocols], min(k, len(task.split.fit))
    accuracy, evidence = task.scored(protocols, k)
    scored = task.folded.codes if task.folded and task.cross_validated else task.truth
    return ColumnScores(
        **dict(accuracy),
        untrained=untrained.scored(protocols, k)[0],
        majority=int((scored == task.codes[task.split.fit].bincount().argmax()).sum()) / len(scored),
        classes=task.classes,
        train_images=len(task.split.fit),
        test_images=len(scored),
        k=k if "knn" in protocols else None,
        effective_images=None if task.group_ids is None else evidence,
        cross_validation=task.folded.summary(protocols, k) if task.folded else None,
        cross_validated=task.cross_validated,
    )
