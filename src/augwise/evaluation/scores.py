"""The probes of one label column on clean features, for an encoder and for an untrained baseline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from augwise.classifiers.fitting import Fit, fit_labels
from augwise.classifiers.linear import LinearProbe, LogisticProblem, choose_penalty
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.metrics import Estimate, MultilabelScores, effective_count
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.results import CrossValidation
from augwise.classifiers.scoring import estimate_of, score_findings
from augwise.classifiers.training_set import Views
from augwise.classifiers.validation import class_scores, finding_scores
from augwise.data.imageset import NO_LABEL, Findings, Labels, evenly_spaced, target_of
from augwise.data.splits import FEW_LABELS, ProbeSplit
from augwise.device import CPU, with_float64
from augwise.embeddings.chunks import ROWS, rows_of
from augwise.evaluation.knn import Folded, knn_predict, nearest_centre
from augwise.result import Result

COLUMN_PROTOCOLS = ("knn", "linear", "centers")
_MOST_FOR_TUNING = 50_000  # images: more would not change the choice of a penalty
_MOST_BYTES_ON_DEVICE = 1 << 30
_TOP = 5  # the guesses that count in `top5`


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
    # Those labels were suggested, and are no fair sample. So `linear` is `predict`'s expected accuracy, which this is.
    expected: Estimate | None = None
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
        few_label_basis: Tensor | None = None,
        device: torch.device = CPU,
        chosen_by: Sequence[str] | None = None,
        parts: Sequence[tuple[str, int]] = (),
    ) -> None:
        self.features = features
        self.labels = labels
        self.split = split
        self.group_ids = group_ids
        self.few_label_basis = few_label_basis
        self.device = with_float64(device)
        self.chosen_by = chosen_by
        self.parts = parts
        self.codes = torch.from_numpy(labels.codes)
        self.truth = self.codes[split.test]
        self.classes = len(labels.classes)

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
    def _metric(self) -> NeighbourMetric:
        """Of every image but those that are scored."""
        rows = np.setdiff1d(np.arange(len(self.features)), self.split.test)
        return NeighbourMetric(self.features, rows, self.group_ids, self.parts, self.few_label_basis)

    def classifier_from(self, rows: np.ndarray, views: Views | None = None, findings: Findings | None = None) -> Fit:
        """`predict`'s classifier, from the labels of these images."""
        labels = _only(findings or self.labels, rows)
        groups = self.group_ids if _can_be_folded(self.group_ids_of(rows)) else None
        return fit_labels(self.features, labels, groups, views=views, metric=self._metric, repeats=1)

    @cached_property
    def _pool(self) -> np.ndarray | None:
        """Where labels are few: all of them but the user's own test images."""
        split = self.split
        everything = np.unique(np.concatenate([split.fit, split.tune, split.test]))
        pool = everything if split.held_out else np.setdiff1d(everything, split.test)
        return pool if len(everything) < FEW_LABELS and _can_be_folded(self.group_ids_of(pool)) else None

    @cached_property
    def folded(self) -> Folded | None:
        pool = self._pool
        return None if pool is None else Folded(self.features[pool], self.codes[pool], self.group_ids_of(pool))

    @cached_property
    def validated(self) -> Fit:
        """`predict`'s classifier on the images of `folded`."""
        return self._validate(self.labels)

    def _validate(self, labels: Labels | Findings) -> Fit:
        if self.split.held_out:
            test = None
            metric = NeighbourMetric(self.features, None, self.group_ids, self.parts, self.few_label_basis)
        else:
            test = self.split.test
            metric = self._metric
        assert self._pool is not None
        labels = _only(labels, self._pool if test is None else np.union1d(self._pool, test))
        return fit_labels(self.features, labels, self.group_ids, self.chosen_by, test=test, metric=metric)

    @property
    def cross_validated(self) -> bool:
        return self.split.held_out and self.folded is not None

    def cross_validation(self, protocols: Sequence[str], k: int) -> CrossValidation | None:
        folded = self.folded
        if folded is None:
            return None
        if "linear" in protocols:
            found = class_scores(Outcomes(self.validated.held_out))
        else:
            found = CrossValidation(
                images=len(folded.codes),
                groups=None if folded.group_ids is None else len(np.unique(folded.group_ids)),
                folds=len(np.unique(folded.assignments)),
                repeats=len(folded.assignments),
                accuracy={},
                classes=list(self.labels.classes),
            )
        for protocol in protocols:
            if protocol != "linear":
                right = folded.predictions(protocol, k) == folded.codes[:, None]
                found.accuracy[protocol] = Estimate.of(right, folded.group_ids)
        return found

    def scored_by_finding(self, findings: Findings) -> MultilabelScores:
        if self.cross_validated:
            return finding_scores(self._validate(findings).held_out)
        fit, test = self.classifier_from(self.split.fit, findings=findings), self.split.test
        return score_findings(fit.logits(self.features[test]), fit.classes, findings, test, self.group_ids)

    def share_right(self, predictions: Tensor) -> float:
        return int((predictions == self.truth).sum()) / len(self.truth)

    def scored(self, protocols: Sequence[str], k: int) -> tuple[Accuracy, float]:
        """With as how many independent images the least certain of them counts."""
        found: dict[str, float] = {}
        counts = []
        for protocol in protocols:
            guesses, truth, group_ids = self._guesses_and_truth(protocol, k)
            right = guesses == truth[:, None, None]
            found[protocol] = int(right[..., 0].sum()) / right[..., 0].numel()
            counts.append(effective_count(right[..., 0], group_ids))
            if protocol == "linear":
                found["mean_per_class"] = mean_per_class(guesses[..., 0].T.flatten(), truth.repeat(right.shape[1]))
                if len(self.codes[self.split.fit].unique()) > _TOP:
                    found["top5"] = int(right.sum()) / right[..., 0].numel()
        if "linear" in protocols and self.expected:
            found["linear"] = self.expected.accuracy
        return Accuracy(**found), min(counts)

    @property
    def expected(self) -> Estimate | None:
        """`predict`'s figure, where the scores would be those of suggested labels."""
        if self.cross_validated and not self.validated.labels_are_random:
            return estimate_of(self.validated)
        return None

    def _guesses_and_truth(self, protocol: str, k: int) -> tuple[Tensor, Tensor, np.ndarray | None]:
        """[image, repeat, guess] with the best first, and those images' classes and groups."""
        if not self.cross_validated or self.folded is None:
            return self._guesses(protocol, k)[:, None], self.truth, self.group_ids_of(self.split.test)
        if protocol != "linear":
            return self.folded.predictions(protocol, k)[..., None], self.folded.codes, self.folded.group_ids
        held_out = self.validated.held_out
        return held_out.logits.topk(min(_TOP, len(held_out.classes))).indices, held_out.truth, held_out.groups

    def _guesses(self, protocol: str, k: int) -> Tensor:
        """[test image, guess], the best first."""
        fit, queries = self.split.fit, rows_of(self.features, self.split.test)
        if protocol == "linear":
            logits = map(self.probe.logits, queries.split(ROWS))
            return torch.cat([part.topk(min(_TOP, part.shape[1])).indices for part in logits])
        bank, labels = rows_of(self.features, fit), self.codes[fit]
        found = (
            knn_predict(bank, labels, queries, min(k, len(fit)), self.device)
            if protocol == "knn"
            else nearest_centre(bank, labels, queries)
        )
        return found[:, None]


def _only(labels: Labels | Findings, rows: np.ndarray) -> Labels | Findings:
    """The other images lose their labels."""
    if isinstance(labels, Findings):
        return replace(labels, known=labels.known & np.isin(np.arange(len(labels.known)), rows))
    return replace(labels, codes=np.where(np.isin(np.arange(len(labels.codes)), rows), labels.codes, NO_LABEL))


def _can_be_folded(group_ids: np.ndarray | None) -> bool:
    return group_ids is None or len(np.unique(group_ids)) > 1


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
        cross_validation=task.cross_validation(protocols, k),
        expected=task.expected if "linear" in protocols else None,
        cross_validated=task.cross_validated,
    )
