"""The protocols for a frozen encoder: few labels, shifted domains, corruptions, rotation and retrieval."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.changes import changes_for, embed_views
from augwise.classifiers.fitting import Fit, fit_labels
from augwise.classifiers.linear import LinearProbe, LogisticProblem, choose_penalty
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.metrics import Estimate, effective_count, mean_interval, student, wilson
from augwise.data.imageset import ImageSet, Labels
from augwise.data.neighbours import nearest
from augwise.data.splits import folds
from augwise.embeddings.chunks import rows_of
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.evaluation.corruptions import GROUPS, SEVERITIES, SUITE, corrupt
from augwise.evaluation.scores import Task
from augwise.views.draw import shuffled
from augwise.views.policy import Policy

_FEW_SHOT_PENALTY = 0.1  # fixed, because tuning it would use more labels than the shots

Predictor = Callable[[Tensor], Tensor]  # from embeddings to the task's class numbers

TRIALS = 10

DOMAINS = {
    "gray": Policy.parse("gray(p=1)"),
    "crop": Policy.parse("crop"),
    "flip": Policy.parse("flip(p=1)"),
    "jitter": Policy.parse("jitter(p=1)"),
    "gray+jitter": Policy.parse("gray(p=1)+jitter(p=1)"),
}

_MOST_CORRUPTED = 1000

_MOST_TURNED = 2500

_NEIGHBOURS = 10


class Learner(Protocol):
    """What learns from the labels in the protocols that have few of them, or that change the images."""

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


class FewShotScores(Estimate):
    """The interval is over the draws of labelled images."""

    untrained: float
    trials: int = TRIALS


def few_shot(trained: ShippedClassifier, untrained: ShippedClassifier, shots: int) -> FewShotScores:
    """A class with fewer images than `shots` gives all it has."""
    accuracies = trial_accuracies(trained.task, trained, shots)
    low, high = mean_interval(accuracies, student(TRIALS - 1))
    return FewShotScores(
        accuracy=float(accuracies.mean()),
        low=low,
        high=high,
        test_images=len(trained.task.truth),
        untrained=float(trial_accuracies(untrained.task, untrained, shots).mean()),
    )


def support(task: Task, shots: int, trial: int) -> np.ndarray:
    order = shuffled(task.split.fit, f"few-shot/{trial}")
    codes = task.codes[order].numpy()
    return np.concatenate([order[codes == code][:shots] for code in np.unique(codes)])


def trial_accuracies(task: Task, learner: Learner, shots: int) -> Tensor:
    queries = task.features[task.split.test]
    predictors = (learner.from_few(support(task, shots, trial)) for trial in range(TRIALS))
    return torch.tensor([task.share_right(predict(queries)) for predict in predictors], dtype=torch.float64)


class DomainScores(Estimate):
    """`accuracy` is of a classifier refitted on the domain, and `clean_probe` of the one fitted on clean images."""

    clean_probe: float
    policy: str
    train_images: int


def shift(
    embedder: Embedder, task: Task, learner: Learner, domains: Mapping[str, Policy], sample: int | None
) -> dict[str, DomainScores]:
    """A classifier on shifted domains (Zhao et al. 2023). A domain is a policy, applied once to every image."""
    fit, test = (shuffled(part, "shift")[:sample] for part in (task.split.fit, task.split.test))
    both = np.concatenate([fit, test])
    truth = task.codes[test]
    predict_clean = learner.clean
    scores = {}
    with embedder.progress.task("Shifting", len(domains) * len(both)) as advance:
        for name, policy in domains.items():
            features = embedder.planned(both, embedder.plan(both, policy), advance)[:, 0]
            bank, queries = features.split([len(fit), len(test)])
            refitted = learner.refitted(bank, fit)
            scores[name] = DomainScores.of(
                refitted(queries) == truth,
                task.group_ids_of(test),
                clean_probe=Estimate.of(predict_clean(queries) == truth).accuracy,
                policy=str(policy),
                train_images=len(fit),
            )
    return scores


class GroupScores(Estimate):
    severities: list[float]
    corruptions: dict[str, list[float]]  # each by severity


class CorruptionScores(Estimate):
    """`accuracy` is the mean over all corruptions and severities; `clean` is of the same images unchanged."""

    suite: str
    clean: float
    groups: dict[str, GroupScores]


def corruption(embedder: Embedder, task: Task, learner: Learner, sample: int | None) -> CorruptionScores:
    """A classifier that was fitted on clean images, on corrupted test images."""
    test = shuffled(task.split.test, "corruption")[: sample or _MOST_CORRUPTED]
    random = torch.Generator().manual_seed(0)
    predict = learner.clean
    groups = {}
    everything = []

    def right(features: Tensor) -> Tensor:
        return predict(features) == task.codes[test]

    total = len(test) * len(SEVERITIES) * sum(map(len, GROUPS.values()))
    with embedder.progress.task("Corrupting", total) as advance:
        for group, corruptions in GROUPS.items():
            changes = [
                partial(corrupt, corruption=kind, level=level, random=random)
                for kind, levels in corruptions.items()
                for level in levels
            ]
            correct = torch.stack([right(embedder.clean(test, advance, change)) for change in changes], dim=1)
            table = correct.double().mean(dim=0).view(len(corruptions), -1)  # [corruption, severity]
            by_name = {kind.__name__: row for kind, row in zip(corruptions, table.tolist(), strict=True)}
            groups[group] = GroupScores.of(
                correct, task.group_ids_of(test), severities=table.mean(dim=0).tolist(), corruptions=by_name
            )
            everything.append(correct)
    clean = Estimate.of(right(task.features[test])).accuracy
    return CorruptionScores.of(
        torch.cat(everything, dim=1), task.group_ids_of(test), suite=SUITE, clean=clean, groups=groups
    )


class RotationScores(Estimate):
    untrained: float
    train_images: int


def rotation(embedder: Embedder, untrained: Embedder, sample: int | None) -> RotationScores:
    """Can a linear probe tell by how many quarter turns an image was rotated? It needs no labels."""
    correct, baseline = (turns_told_right(subject, sample) for subject in (embedder, untrained))
    fit, test = _split(embedder.images, sample)
    group_ids = embedder.images.group_ids_of(test)
    return RotationScores.of(correct, group_ids, untrained=Estimate.of(baseline).accuracy, train_images=len(fit))


def _split(images: ImageSet, sample: int | None) -> tuple[np.ndarray, np.ndarray]:
    fit = shuffled(images.training_indices, "rotation")
    test = shuffled(images.scored_indices, "rotation")
    if not len(test):
        held = _fifth(images, fit)
        test, fit = fit[held], fit[~held]
    if not len(fit):
        raise InputError(f"{images.name} has too few images for the rotation probe. Give it two or more.")
    return fit[: sample or _MOST_TURNED], test[: sample or _MOST_TURNED]


def _fifth(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    return folds(np.zeros_like(indices), images.group_ids_of(indices), 5) == 0


def turns_told_right(embedder: Embedder, sample: int | None = None) -> Tensor:
    """[test image, turn]"""
    fit, test = _split(embedder.images, sample)
    both = np.concatenate([fit, test])
    with embedder.progress.task("Rotating", 4 * len(both)) as advance:
        turned = [embedder.clean(both, advance, partial(torch.rot90, k=turns, dims=(2, 3))) for turns in range(4)]
    features, turns = torch.stack(turned, dim=1).flatten(0, 1), torch.arange(4).repeat(len(both))
    fitted, held = 4 * len(fit), _fifth(embedder.images, fit).repeat(4)  # all four turns of an image stay on one side
    rest, tune = (np.flatnonzero(~held), np.flatnonzero(held)) if not held.all() else (np.arange(fitted), np.arange(0))
    penalty = choose_penalty(features[rest], turns[rest], features[tune], turns[tune])
    probe = LogisticProblem(features[:fitted], turns[:fitted]).solve(penalty)
    return (probe.predict(features[fitted:]) == turns[fitted:]).view(-1, 4)


class Precision(BaseModel):
    precision: float
    low: float
    high: float


class Rival(Precision):
    model: str


class RetrievalScores(Precision):
    k: int
    test_images: int
    against: Rival


def retrieval(task: Task, rival_features: Tensor, rival_name: str) -> RetrievalScores:
    """The share of a test image's nearest training images that have its class, for two models."""
    fit, test = task.split.fit, task.split.test
    k = min(_NEIGHBOURS, len(fit))

    def precision(features: Tensor) -> dict[str, float]:
        _, rows = nearest(rows_of(features, test), rows_of(features, fit), k, task.device)
        shares = (task.codes[fit][rows] == task.truth[:, None]).double().mean(dim=1)
        mean, group_ids = float(shares.mean()), task.group_ids_of(test)
        low, high = mean_interval(shares) if group_ids is None else wilson(mean, effective_count(shares, group_ids))
        return {"precision": mean, "low": low, "high": high}

    against = Rival(model=rival_name, **precision(rival_features))
    return RetrievalScores(**precision(task.features), k=k, test_images=len(test), against=against)
