"""What learns from the labels in the protocols that have few of them, or that change the images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.changes import changes_for, embed_views
from augwise.classifiers.fitting import Fit, fit_labels
from augwise.classifiers.linear import LinearProbe, LogisticProblem
from augwise.classifiers.metric import NeighbourMetric
from augwise.data.imageset import Labels
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.scores import Task

_FEW_SHOT_PENALTY = 0.1  # fixed, because tuning it would use more labels than the shots

Predictor = Callable[[Tensor], Tensor]  # from embeddings to the task's class numbers


class Learner(Protocol):
    @property
    def clean(self) -> Predictor:
        """From all training labels, on the images as they are."""

    def from_few(self, rows: np.ndarray) -> Predictor: ...

    def refitted(self, features: Tensor, rows: np.ndarray) -> Predictor:
        """From other embeddings [row, feature] of these images."""


@dataclass(frozen=True)
class ShippedClassifier:
    """What `predict` fits, so that `evaluate` scores what its user will get."""

    task: Task
    embedder: Embedder

    @cached_property
    def clean(self) -> Predictor:
        rows = self.task.split.fit
        views = embed_views(self.embedder, changes_for(self.embedder), rows, self.task.labels.codes[rows])
        return self._predictor(self.task.classifier_from(rows, views))

    def from_few(self, rows: np.ndarray) -> Predictor:
        return self._predictor(self.task.classifier_from(rows))

    def refitted(self, features: Tensor, rows: np.ndarray) -> Predictor:
        task = self.task
        if len(np.unique(task.labels.codes[rows])) == 1:
            return lambda queries: task.codes[rows[:1]].expand(len(queries))
        labels = Labels(task.labels.classes, task.labels.codes[rows])
        metric = NeighbourMetric(features, None, task.group_ids_of(rows), task.parts, task.few_label_basis)
        return self._predictor(fit_labels(features, labels, metric=metric, repeats=1))

    def _predictor(self, classifier: Fit) -> Predictor:
        codes = torch.tensor([self.task.labels.classes.index(name) for name in classifier.classes])
        return lambda features: codes[classifier.answers(features)]


@dataclass(frozen=True)
class PapersProbe:
    """Plain logistic regression, which the papers' tables are about."""

    task: Task

    @property
    def clean(self) -> Predictor:
        return self.task.probe.predict

    def from_few(self, rows: np.ndarray) -> Predictor:
        """On the features as they were before any decorrelation: a few labels do best along the broad directions."""
        task = self.task
        basis = torch.eye(task.features.shape[1]) if task.few_label_basis is None else task.few_label_basis
        probe = LogisticProblem(task.features[rows] @ basis, task.codes[rows]).solve(_FEW_SHOT_PENALTY)
        return LinearProbe(basis @ probe.weight, probe.bias).predict

    def refitted(self, features: Tensor, rows: np.ndarray) -> Predictor:
        """With the penalty that was chosen on clean images."""
        return LogisticProblem(features, self.task.codes[rows]).solve(self.task.penalty).predict
