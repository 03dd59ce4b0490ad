"""The probes of one label column on clean features, for an encoder and for its untrained twin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import Labels
from augwise.data.splits import ProbeSplit
from augwise.evaluation.knn import knn_predict
from augwise.evaluation.linear import LinearProbe, LogisticProblem, choose_penalty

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


class Task:
    """One encoder's features and one label column. The linear probe is fitted once, whoever asks for it."""

    def __init__(self, features: Tensor, labels: Labels, split: ProbeSplit) -> None:
        self.features, self.codes, self.split = features, torch.from_numpy(labels.codes), split
        self.truth, self.classes = self.codes[split.test], len(labels.classes)

    @cached_property
    def penalty(self) -> float:
        fit, tune = self.split.tune_fit, self.split.tune
        return choose_penalty(self.features[fit], self.codes[fit], self.features[tune], self.codes[tune])

    @cached_property
    def probe(self) -> LinearProbe:
        return LogisticProblem(self.features[self.split.fit], self.codes[self.split.fit]).solve(self.penalty)

    def share_right(self, predictions: Tensor) -> float:
        return int((predictions == self.truth).sum()) / len(self.truth)

    def accuracies(self, protocols: Sequence[str], k: int) -> dict[str, float]:
        bank, labels, queries = (
            self.features[self.split.fit],
            self.codes[self.split.fit],
            self.features[self.split.test],
        )
        found = {}
        if "knn" in protocols:
            found["knn"] = self.share_right(knn_predict(bank, labels, queries, k))
        if "centers" in protocols:
            found["centers"] = self.share_right(nearest_centre(bank, labels, queries))
        if "linear" in protocols:
            logits = self.probe.logits(queries)
            found["linear"] = self.share_right(logits.argmax(dim=1))
            found["mean_per_class"] = mean_per_class(logits.argmax(dim=1), self.truth)
            if len(labels.unique()) > 5:
                found["top5"] = self.share_right(logits.topk(5).indices.T)
        return found


def nearest_centre(bank: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """A centre is the mean of a class's unit embeddings, not normalised again."""
    counts = labels.bincount()
    centres = bank.new_zeros(len(counts), bank.shape[1]).index_add_(0, labels, normalize(bank))
    distances = torch.cdist(normalize(queries), centres / counts.clamp(min=1)[:, None])
    return distances.masked_fill(counts == 0, math.inf).argmin(dim=1)


def mean_per_class(predictions: Tensor, truth: Tensor) -> float:
    counts = truth.bincount()
    return float((truth.bincount((predictions == truth).double()) / counts)[counts > 0].mean())


def score_column(task: Task, untrained: Task, protocols: Sequence[str], k: int) -> ColumnScores:
    split, k = task.split, min(k, len(task.split.fit))
    return ColumnScores(
        **task.accuracies(protocols, k),
        untrained=Accuracy(**untrained.accuracies(protocols, k)),
        majority=task.share_right(task.codes[split.fit].bincount().argmax()),
        classes=task.classes,
        train_images=len(split.fit),
        test_images=len(split.test),
        k=k if "knn" in protocols else None,
    )
