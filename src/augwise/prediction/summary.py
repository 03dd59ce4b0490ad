"""From the answers to `predict`'s result: the counts, the scores on labels that were not learnt, and what to check."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from augwise.classifiers.learning_curve import LearningCurve, learning_curve
from augwise.classifiers.metrics import MultilabelScores
from augwise.classifiers.number_scores import score_numbers
from augwise.classifiers.results import (
    AutomaticShare,
    Expected,
    ExpectedNumbers,
    NumberScores,
    OperatingPoint,
    Validation,
)
from augwise.classifiers.saved import ClassifierInfo
from augwise.classifiers.scoring import TestScores, score_answers, score_findings
from augwise.classifiers.targets import labelled_rows, labels_of, own_test
from augwise.data.copies import copies_of
from augwise.data.imageset import Findings
from augwise.data.scale import Scale
from augwise.drift.results import Drift
from augwise.labels.chosen_by import RANDOM
from augwise.prediction.answers import Predicted
from augwise.prediction.fitting import Update
from augwise.prediction.group_answers import GroupSummary

# What a classifier promises of images like those that it was fitted on.
_PROMISES = ("expected", "robustness", "changes", "change_errors", "operating_points", "automatic_shares", "automatic")
_LEAST_SURPRISE = 0.05  # a smaller gap between a test and the expected accuracy changes no plan, however sure it is


class Flagged(BaseModel):
    """In a multi-label task, `label` and `other` are the two answers about one finding.

    Of a number or a grade, `label` is the value, and `confidence` that of its `interval`.
    """

    path: str
    label: str  # the likeliest one
    confidence: float
    other: str  # the runner-up, or for a doubted label the given one
    other_probability: float | None = None
    interval: str | None = None


class LeftOut(BaseModel):
    """Labelled images that are not scored, counted by the reason."""

    outside_test: int = 0  # the data has a test split, and they are in another
    chosen: int = 0  # they are no random sample: their chosen_by says so
    copies: int = 0  # of images that were learnt from


class Prediction(Validation):
    images: int  # that were given a label
    skipped: int = 0  # files that could not be: their rows give the reason
    counts: dict[str, int]  # of the predicted labels
    scale: Scale | None = None  # of a number or a grade
    fitted: bool = False  # the classifier is new. Else it was saved earlier, and so were its scores.
    close_up: str | None = None  # what the classifier looks at, if not the whole image
    update: Update | None = None
    learning_curve: LearningCurve | None = None  # of a first fit
    # `expected` is of these very images. Else it is of images like those that the classifier was fitted on.
    expected_here: bool = False
    drift: Drift | None = None  # unless the classifier was fitted on these images
    unfamiliar: int = 0  # images unlike those that it was fitted on
    thresholds: dict[str, float] | None = None
    min_accuracy: float | None = None
    automatic: AutomaticShare | None = None  # what to expect of the answers that are not marked as unsure
    unsure: int | None = None  # the images that are
    # On the labelled data's own test split, or else on the labelled ones among new images.
    test: TestScores | NumberScores | None = None
    test_split: bool = False  # it is the first
    # If it is further from the expected accuracy than chance would take it.
    test_surprise: Literal["above", "below"] | None = None
    left_out: LeftOut | None = None  # of `test`
    test_multilabel: MultilabelScores | None = None
    by_group: GroupSummary | None = None  # where images have groups
    expected_by_group: Expected | ExpectedNumbers | None = None
    label_next: list[Flagged] = Field(default_factory=list)
    likely_wrong: list[Flagged] = Field(default_factory=list)


def summarise(predicted: Predicted, learnt: Predicted | None, framing: str | None) -> Prediction:
    """`learnt` is for the images that this command fitted the classifier on, which may be the same."""
    images, info, answers = predicted.images, predicted.classifier.info, predicted.answers
    update = learnt.fitted.update if learnt and learnt.fitted else None
    has_unlabelled = len(labelled_rows(labels_of(predicted.images))) < len(images)
    drifted = predicted.drift is not None and predicted.drift.detected
    figures = dict(info.figures) | {"automatic": info.automatic, "operating_points": _operating_points(info)}
    found = Prediction(
        **figures | dict.fromkeys(_PROMISES if drifted else ()),
        images=len(images),
        skipped=len(images.skipped),
        counts=_counts(predicted),
        scale=info.link.scale if info.link else None,
        fitted=learnt is not None,
        close_up=framing,
        update=update,
        expected_here=predicted.fitted is not None and has_unlabelled and (update is None or update.validated),
        drift=predicted.drift,
        unfamiliar=int(answers.unfamiliar.sum()),
        thresholds=info.thresholds or None,
        min_accuracy=info.min_accuracy,
        unsure=None if answers.unsure is None else int(answers.unsure.sum()),
        label_next=[_flagged(predicted, row) for row in predicted.label_next],
    )

    if learnt is not None:
        found.likely_wrong = _likely_wrong(learnt)
        if learnt.fitted and found.expected and update is None:
            _forecast(found, learning_curve(learnt.fitted.fit, found.expected))
        if found.sites and learnt.images.groups and (update is None or update.validated):
            found.sites = found.sites.named(learnt.images.groups.classes)
        _score(found, learnt, *_test_split(learnt))
        found.test_split = found.test is not None
    if found.test is None and predicted.fitted is None:
        _score(found, predicted, *_fair_sample(predicted, learnt))
    if groups := predicted.groups:
        test = learnt.groups.scores(were_learnt=True) if learnt and learnt.groups else None
        found.by_group = groups.summary(test or (None if predicted.fitted else groups.scores(were_learnt=False)))
        found.expected_by_group = None if drifted else groups.expected
    if isinstance(found.test, TestScores) and isinstance(found.expected, Expected):
        found.test_surprise = _surprise(found.test, found.expected)
    elif isinstance(found.test, NumberScores) and isinstance(found.expected, ExpectedNumbers):
        found.test_surprise = _surprising_error(found.test, found.expected)
    return found


def _forecast(prediction: Prediction, curve: LearningCurve | None) -> None:
    prediction.learning_curve = curve
    if curve and isinstance(prediction.expected, Expected):
        prediction.expected = prediction.expected.model_copy(update={"with_twice_the_labels": curve.twice.value})


def _counts(predicted: Predicted) -> dict[str, int]:
    names, places = predicted.categories
    if predicted.classifier.info.link:
        return {name: int((places == place).sum()) for place, name in enumerate(names)}
    return dict(zip(names, predicted.marks.sum(dim=0).tolist(), strict=True))


def _operating_points(info: ClassifierInfo) -> dict[str, list[OperatingPoint]] | None:
    """Of the classes that have a threshold, or else of the one of two that matters, or of each of two findings."""
    points = info.operating_points or {}
    names = list(info.thresholds)
    if not names and len(info.classes) <= 2:
        names = list(points)[:1] if info.target.exclusive else list(points)
    return {name: points[name] for name in names if name in points} or None


def _test_split(learnt: Predicted) -> tuple[np.ndarray, LeftOut]:
    rows = np.intersect1d(own_test(learnt.images), labelled_rows(labels_of(learnt.images)))
    copies = learnt.images.leaked[rows]
    return rows[~copies], LeftOut(copies=int(copies.sum()))


def _fair_sample(predicted: Predicted, learnt: Predicted | None) -> tuple[np.ndarray, LeftOut]:
    """The images whose labels may score a classifier: a test split if there is one, and none that was picked."""
    labelled = labelled_rows(labels_of(predicted.images))
    rows, left_out = _test_split(predicted)
    if len(rows) or left_out.copies:
        left_out.outside_test = len(labelled) - len(rows) - left_out.copies
    else:
        rows = labelled
    at_random = np.isin(predicted.images.chosen_by, ("", RANDOM))[rows]
    left_out.chosen = int((~at_random).sum())
    rows = rows[at_random]
    if learnt and learnt.fitted and len(rows):
        copies = copies_of(predicted.images, rows, learnt.images, learnt.fitted.fit.rows)
        left_out.copies += int(copies.sum())
        rows = rows[~copies]
    return rows, left_out


def _score(prediction: Prediction, predicted: Predicted, rows: np.ndarray, left_out: LeftOut) -> None:
    images, info, answers = predicted.images, predicted.classifier.info, predicted.answers
    if left_out != LeftOut():
        prediction.left_out = left_out
    # One class for each image may be scored against findings too, by their combination.
    labels = images.target if info.target.exclusive else info.target.labels_of(images)
    if labels is None or not len(rows) or predicted.has_labels_of_groups:
        return
    if info.link:
        truth = info.target.truth(labels, rows, info.classes)
        prediction.test = score_numbers(info.link, answers.probabilities[rows], truth, images.group_ids_of(rows))
        return
    prediction.test = score_answers(answers.label[rows], info.classes, labels, rows, images.group_ids)
    if isinstance(labels, Findings):
        probabilities = answers.probabilities[rows]
        prediction.test_multilabel = score_findings(probabilities, info.classes, labels, rows, images.group_ids)


def _surprise(test: TestScores, expected: Expected) -> Literal["above", "below"] | None:
    """Whether the gap lies outside its own interval, which is made from the two (Newcombe 1998)."""
    gap = test.accuracy - expected.accuracy
    if gap > max(_LEAST_SURPRISE, math.hypot(test.accuracy - test.low, expected.high - expected.accuracy)):
        return "above"
    if -gap > max(_LEAST_SURPRISE, math.hypot(test.high - test.accuracy, expected.accuracy - expected.low)):
        return "below"
    return None


def _surprising_error(test: NumberScores, expected: ExpectedNumbers) -> Literal["above", "below"] | None:
    """As for an accuracy, "above" means better."""
    return "above" if test.high < expected.low else "below" if test.low > expected.high else None


def _likely_wrong(learnt: Predicted) -> list[Flagged]:
    info = learnt.classifier.info
    rows = np.array(learnt.doubted, np.int64)
    given = info.target.truth(info.target.labels_of(learnt.images), rows, info.classes)
    return [_flagged(learnt, row, own) for row, own in zip(learnt.doubted, given, strict=True)]


def _flagged(predicted: Predicted, row: int, given: Tensor | None = None) -> Flagged:
    info = predicted.classifier.info
    names, probabilities = info.classes, predicted.answers.probabilities[row]
    if link := info.link:
        value, low, high = map(float, (predicted.answers.label[row], *link.interval(probabilities[0])))
        return Flagged(
            path=predicted.images.ids[row],
            label=link.scale.shown(value),
            confidence=float(predicted.answers.confidence[row]),
            other="" if given is None else link.scale.shown(float(given)),
            interval=link.scale.shown_between(low, high),
        )
    if not info.target.exclusive:
        # The finding that is least certain, or most at odds with the given ones, as a choice between two classes.
        urgency = -(probabilities - 0.5).abs() if given is None else (probabilities - given.float()).abs()
        place = int(urgency.argmax())
        names = [names[place], f"no {names[place]}"]
        probabilities = torch.stack([probabilities[place], 1 - probabilities[place]])
        given = None
    first, second = probabilities.topk(2).indices.tolist()
    other = second if given is None else int(given)
    return Flagged(
        path=predicted.images.ids[row],
        label=names[first],
        confidence=float(probabilities[first]),
        other=names[other],
        other_probability=float(probabilities[other]),
    )
