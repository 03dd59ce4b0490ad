"""Score a classifier on labels that it did not learn from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from augwise.classifiers.fitting import Fit, TooFewLabelsError, fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.metrics import Estimate, MultilabelScores, multilabel_scores
from augwise.classifiers.number_scores import score_numbers
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.results import NumberScores
from augwise.classifiers.targets import FINDINGS, classes_among, labelled_rows, labels_of, link_of, own_test, target_for
from augwise.data.imageset import Findings, Labels
from augwise.data.scale import Numbers, Scale
from augwise.embeddings.embedder import Embedder


class TestScores(Estimate):
    """In a multi-label task, an image counts as right if all its findings are."""

    balanced_accuracy: float | None = None  # the mean of `recall`
    recall: dict[str, float] = Field(default_factory=dict)  # of each class that the images have
    labels: dict[str, int] = Field(default_factory=dict)
    unlearnt: list[str] = Field(default_factory=list)  # those of these classes that the classifier does not know


class Measure(BaseModel):
    """Where labels were suggested, their own score would mislead, and `cross_validated` is the expected accuracy."""

    cross_validated: Estimate
    test: Estimate | None = None


class NumberMeasure(BaseModel):
    """The same for a number or a grade."""

    scale: Scale
    cross_validated: NumberScores
    test: NumberScores | None = None


def score_answers(
    answers: Tensor, classes: list[str], labels: Labels | Findings, rows: np.ndarray, groups: np.ndarray | None
) -> TestScores:
    """`answers` are for the labelled images `rows`, and `groups` cover every image."""
    target, present = target_for(labels), classes_among(labels, rows)
    unlearnt = [name for name in present if name not in classes]
    every_class = classes + unlearnt
    truth = target.marks(target.truth(labels, rows, every_class), len(every_class))
    said = torch.zeros_like(truth)
    said[:, : len(classes)] = target.marks(answers, len(classes))
    counts = dict(zip(every_class, truth.sum(dim=0).tolist(), strict=True))
    found = dict(zip(every_class, (truth & said).sum(dim=0).tolist(), strict=True))
    recall = {name: found[name] / counts[name] for name in present}
    return TestScores.of(
        (said == truth).all(dim=1),
        None if groups is None else groups[rows],
        balanced_accuracy=np.mean(list(recall.values())) if recall else None,
        recall=recall,
        labels={name: counts[name] for name in present},
        unlearnt=unlearnt,
    )


def score_findings(
    probabilities: Tensor, classes: list[str], labels: Findings, rows: np.ndarray, groups: np.ndarray | None
) -> MultilabelScores:
    present = FINDINGS.truth(labels, rows, classes)
    return multilabel_scores(probabilities, present, classes, None if groups is None else groups[rows])


def estimate_of(fit: Fit) -> Estimate:
    """The cross-validated accuracy of random labels. If some were suggested, it is `predict`'s expected accuracy."""
    outcomes = Outcomes(fit.held_out)
    if fit.labels_are_random:
        return outcomes.of_labels
    return Estimate(**outcomes.accuracy._asdict(), test_images=len(fit.held_out))


def measure(
    features: Tensor,
    labels: Labels | Findings,
    *,
    test: np.ndarray | None = None,
    group_ids: np.ndarray | None = None,
    chosen_by: Sequence[str] | None = None,
    parts: Sequence[tuple[str, int]] = (),
    basis: Tensor | None = None,
    scored: np.ndarray | None = None,
) -> Measure | None:
    """The accuracy of `predict`'s classifier, without views. None if the labels do not tell two classes apart.

    `features`, `labels`, `group_ids` and `chosen_by` cover every image, and the unlabelled ones help. The indices
    `test` are not learnt from, and those `scored` are by default the same. `parts` and `basis` are the encoder's.
    """
    test = np.zeros(0, np.int64) if test is None else test
    metric = NeighbourMetric(features, np.setdiff1d(np.arange(len(features)), test), group_ids, parts, basis)
    try:
        fit = fit_labels(features, labels, group_ids, chosen_by, test=test, metric=metric)
    except TooFewLabelsError:
        return None
    found = Measure(cross_validated=estimate_of(fit))
    rows = np.intersect1d(test if scored is None else scored, labelled_rows(labels))
    if len(rows):
        found.test = score_answers(fit.answers(features[rows]), fit.classes, labels, rows, group_ids)
    return found


def measure_images(embedder: Embedder, parts: Sequence[tuple[str, int]]) -> Measure | None:
    """As `measure`, with all that the images know: their labels, groups, test split and `chosen_by`."""
    images = embedder.images
    labels = labels_of(images)
    if labels is None:
        return None
    test = own_test(images)
    return measure(
        embedder.features,
        labels,
        test=test,
        group_ids=images.group_ids,
        chosen_by=images.chosen_by,
        parts=parts,
        basis=embedder.few_label_basis,
        scored=np.intersect1d(test, images.indices("test")),
    )


def measure_numbers(embedder: Embedder, labels: Numbers) -> NumberMeasure | None:
    """As `measure_images`, for a number or a grade."""
    images, features = embedder.images, embedder.features
    test, metric = own_test(images), NeighbourMetric.of_images(embedder)
    try:
        fit = fit_labels(features, labels, images.group_ids, images.chosen_by, test=test, metric=metric)
    except TooFewLabelsError:
        return None
    link = link_of(fit.target)
    assert fit.evidence is not None and link is not None
    folded = score_numbers(link, fit.evidence.logits[..., 0], fit.evidence.truth, fit.evidence.groups)
    found = NumberMeasure(scale=labels.scale, cross_validated=folded)
    if len(rows := labels.among(np.intersect1d(test, images.indices("test")))):
        truth = fit.target.truth(labels, rows, fit.classes)
        found.test = score_numbers(link, fit.logits(features[rows]), truth, images.group_ids_of(rows))
    return found
