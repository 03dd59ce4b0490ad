"""Repeated, stratified cross-validation that keeps each group in one fold, and each view in its image's fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers import metrics
from augwise.classifiers.intervals import Estimate
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metrics import Bounded, MultilabelScores
from augwise.classifiers.results import CalibrationBin, CrossValidation
from augwise.classifiers.targets import are_right, confidence_of, probabilities_of, strata
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.splits import folds
from augwise.labels.chosen_by import RANDOM

_FOLDS = 5
_MOST_REPEATED = 99  # with more labels, one repeat is steady enough
_BIN_EDGES = (0.0, 0.5, 0.7, 0.9, 0.97, 1.0)  # of confidence: most answers lie near 1


def assign_folds(targets: Tensor, groups: np.ndarray | None, repeats: int = 3) -> np.ndarray:
    """[repeat, image]"""
    count = min(_FOLDS, len(targets) if groups is None else len(np.unique(groups)))
    repeats = repeats if len(targets) <= _MOST_REPEATED else 1
    return np.stack([folds(strata(targets), groups, count, seed) for seed in range(repeats)])


def splits_of(assignments: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The repeat, the images that are held out, and the others."""
    for repeat, assignment in enumerate(assignments):
        for fold in np.unique(assignment):
            yield repeat, np.flatnonzero(assignment == fold), np.flatnonzero(assignment != fold)


def cross_val_logits(
    fit: Callable[[TrainingSet], LinearProbe], training: TrainingSet, views: Views, assignments: np.ndarray
) -> tuple[Tensor, Tensor]:
    """[image, repeat, output] and [view, repeat, output], each from a probe that saw nothing of its group."""
    logits = view_logits = torch.empty(0)
    for repeat, held, kept in splits_of(assignments):
        probe = fit(training[kept])
        if not len(logits):
            logits = torch.zeros(len(training), len(assignments), len(probe.bias))
            view_logits = torch.zeros(len(views), len(assignments), len(probe.bias))
        logits[held, repeat] = probe.logits(training.unit[held])
        held_views = np.flatnonzero(np.isin(views.rows, held))
        view_logits[held_views, repeat] = probe.logits(views.features[held_views])
    return logits, view_logits


def can_be_judged(training: TrainingSet) -> Tensor:
    """[image]: its class has images outside its group, so a probe that never saw it could still be right."""
    if training.multilabel:
        return torch.ones(len(training), dtype=torch.bool)
    pairs = np.unique(np.stack([training.targets.numpy(), training.group_numbers]), axis=1)
    groups_of_class = np.bincount(pairs[0])
    return torch.from_numpy(groups_of_class > 1)[training.targets]


@dataclass(frozen=True)
class OutOfFold:
    """The calibrated predictions for labelled images, by classifiers that saw nothing of their group."""

    rows: np.ndarray  # the images
    logits: Tensor  # [image, repeat, class]
    targets: Tensor
    classes: list[str]
    groups: np.ndarray | None
    assignments: np.ndarray  # [repeat, image]: the fold
    chosen_by: np.ndarray  # [image], "" where nothing is recorded

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @cached_property
    def random(self) -> np.ndarray:
        """[image]: it was drawn at random, or is taken to have been."""
        return np.isin(self.chosen_by, (RANDOM, ""))

    @cached_property
    def probabilities(self) -> Tensor:
        """[image, repeat, class]"""
        return probabilities_of(self.logits, self.multilabel)

    @cached_property
    def confidence(self) -> Tensor:
        """[image, repeat]"""
        return confidence_of(self.probabilities, self.multilabel)

    @cached_property
    def right(self) -> Tensor:
        """[image, repeat]"""
        return are_right(self.logits.transpose(0, 1), self.targets).T

    @property
    def accuracy(self) -> Estimate:
        return Estimate.of(self.right, self.groups)

    def finding_scores(self) -> MultilabelScores:
        return metrics.multilabel_scores(self.logits, self.targets, self.classes, self.groups)

    def class_scores(self) -> CrossValidation:
        truth = self.targets.numpy()
        answers = self.logits.argmax(dim=2).T.numpy()
        weights = metrics.bootstrap_weights(np.arange(len(truth)) if self.groups is None else self.groups)
        balanced = [metrics.balanced_accuracy(each, truth, weights) for each in answers]
        present = np.unique(truth)
        scores = self.logits.log_softmax(dim=2)[:, :, present].transpose(0, 1).numpy()
        areas = [metrics.auroc(each, truth[:, None] == present, weights) for each in scores]
        # One answer for each image, so that the counts are whole and add up.
        overall = self.probabilities.mean(dim=1).argmax(dim=1).numpy()
        return CrossValidation(
            images=len(self),
            groups=None if self.groups is None else len(np.unique(self.groups)),
            folds=len(np.unique(self.assignments)),
            repeats=len(self.assignments),
            accuracy={"linear": self.accuracy},
            balanced_accuracy=Bounded.of(np.mean(balanced, axis=0)),
            auroc=Bounded.of(np.mean(areas, axis=0)),
            classes=self.classes,
            confusion=metrics.confusion_matrix(truth, overall, len(self.classes)).tolist(),
        )

    def calibration_bins(self) -> list[CalibrationBin]:
        places = torch.bucketize(self.confidence, torch.tensor(_BIN_EDGES[1:-1]))
        bins = []
        for place in places.unique().tolist():
            inside = places == place
            found = CalibrationBin(
                low=_BIN_EDGES[place],
                high=_BIN_EDGES[place + 1],
                images=int(inside.sum()) / len(self.assignments),
                confidence=float(self.confidence[inside].mean()),
                accuracy=float(self.right[inside].double().mean()),
            )
            bins.append(found)
        return bins
