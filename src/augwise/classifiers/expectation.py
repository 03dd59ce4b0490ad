"""What to expect of a classifier on the images that have no label.

Suggested labels are no random sample: they are typical at first and hard later, so their own accuracy misleads. But
they do show how often an answer of a given confidence is right, and every unlabelled image has a confidence. Labels
that were drawn at random anchor that relation, and the others may deviate from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import OutOfFold
from augwise.classifiers.intervals import Z, effective_count, wilson
from augwise.classifiers.results import AutomaticShare, Expected
from augwise.classifiers.targets import as_marks, confidence_of
from augwise.classifiers.thresholds import WORTH_OF_MODEL, ErrorRates, decide
from augwise.errors import listing
from augwise.labels.chosen_by import COVERAGE, RANDOM, RARE, UNCERTAIN, USER

# Standard deviations before any label is seen, in log odds.
_INTERCEPT = 0.6  # of the relation between confidence and being right
_SLOPE = 0.3
_SUGGESTED = 0.4  # of how far each kind of suggested label deviates from that relation
_FREELY_CHOSEN = 1.0  # the same for labels that the user picked
# Cross-validated answers share their training images, so their mean varies more than that of independent ones.
_SHARED_VARIANCE = 1.5
# An uncertain image was chosen to fill a gap, which opens again when it is held out. So its confidence says less than
# an unlabelled image's does, and the slope grows by this much with the share of such labels. Where classes overlap,
# a hard image fills no gap, and this is too hopeful. It is the compromise that did best in simulations.
_STEEPER = 0.25
_ADDED_DOUBT = 0.25  # in log odds, if all labels were suggested; from the same simulations
_NEWTON_STEPS = 25
_FEW_LABELS = 10  # below this, a class's recall is hardly known
_FEW_RANDOM = 10  # below this, little anchors the relation
_ROUGH = 0.1  # an interval that reaches this far down is pointed out
_SETTLED = 0.03  # if half the labels change fewer answers than this, more are unlikely to help
_SHARE_STEPS = 40  # at which the accuracy of the surest answers is given


class Interval(NamedTuple):
    accuracy: float
    low: float
    high: float

    def without(self, right: Tensor, others: int) -> Interval:
        """For the `others` alone, from the estimate for them and for some images known to be `right` or not."""
        rest = (np.array(self) * (others + len(right)) - int(right.sum())) / others
        return Interval(*rest.clip(0, 1).tolist())


@dataclass(frozen=True)
class Reliability:
    """How often an answer of a given confidence is right: a line from one's log odds to the other's."""

    line: np.ndarray  # the intercept and the slope
    covariance: np.ndarray
    suggested: float  # the share of the labels that were not drawn at random
    labels: int

    @classmethod
    def of(cls, held_out: OutOfFold) -> Reliability:
        """By Bayesian logistic regression, in Laplace's approximation."""
        kinds = np.where(np.isin(held_out.chosen_by, (COVERAGE, UNCERTAIN, RARE)), held_out.chosen_by, USER)
        kinds = np.where(held_out.random, RANDOM, kinds)
        other_kinds = sorted(set(kinds) - {RANDOM})
        repeats = held_out.right.shape[1]
        marks = np.repeat(kinds, repeats)[:, None] == np.array(other_kinds, str)
        design = np.column_stack([_terms(held_out.confidence.flatten()), marks])
        outcomes = held_out.right.flatten().numpy()

        # Repeats of one image are no more evidence, nor wholly are images of one group. The confidence was calibrated
        # on these same labels, so the prior is no more evidence either.
        share = effective_count(held_out.right, held_out.groups) / len(held_out)
        weight = share / repeats
        deviations = [_INTERCEPT, _SLOPE, *(_FREELY_CHOSEN if kind == USER else _SUGGESTED for kind in other_kinds)]
        precision = share * np.diag(np.array(deviations) ** -2)
        calibrated = np.eye(len(deviations))[1]  # a slope of 1, and nothing else
        found = calibrated.copy()
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(design @ found)
            curvature = weight * (design.T * chances * (1 - chances)) @ design + precision
            gradient = weight * design.T @ (outcomes - chances) - precision @ (found - calibrated)
            found += np.linalg.solve(curvature, gradient).clip(-0.5, 0.5)

        line = found[:2] * [1, 1 + _STEEPER * (kinds == UNCERTAIN).mean()]
        covariance = _SHARED_VARIANCE * np.linalg.inv(curvature)[:2, :2]
        return cls(line, covariance, float((kinds != RANDOM).mean()), len(held_out))

    def accuracy_at(self, confidence: Tensor) -> Interval:
        """Of answers that have these confidences."""
        terms = _terms(confidence)
        chances = _sigmoid(terms @ self.line)
        accuracy = float(chances.mean().clip(1e-6, 1 - 1e-6))
        # Three variances in log odds.
        spread = accuracy * (1 - accuracy)
        gradient = chances * (1 - chances) @ terms / len(terms) / spread
        of_line = gradient @ self.covariance @ gradient
        of_suggestions = (_ADDED_DOUBT * self.suggested) ** 2
        of_luck = min(1.0, 1 / (len(terms) * spread))
        half = Z * np.sqrt(of_line + of_suggestions + of_luck)
        low, high = _sigmoid(np.log(accuracy / (1 - accuracy)) + np.array([-half, half]))
        # However sure the classifier is, about this share of the images may be of a kind that no label has met.
        unmet = 1 / self.labels
        return Interval(accuracy, float(max(0, low - unmet)), float(high))


def expected_accuracy(held_out: OutOfFold, probabilities: Tensor) -> Interval:
    """Of images that have these probabilities. Without any, it is that of the labels themselves."""
    if not len(probabilities):
        estimate = held_out.accuracy
        return Interval(estimate.accuracy, estimate.low, estimate.high)
    return Reliability.of(held_out).accuracy_at(confidence_of(probabilities, held_out.multilabel))


def automatic_shares(held_out: OutOfFold, before: Tensor, after: Tensor) -> list[AutomaticShare]:
    """The accuracy of the surest answers, from some images' probabilities `before` and `after` the temperature."""
    reliability = Reliability.of(held_out)
    shown, order = confidence_of(after, held_out.multilabel).sort(descending=True)
    confidence = confidence_of(before, held_out.multilabel)[order]
    counts = np.unique(np.ceil(np.linspace(0, len(order), _SHARE_STEPS + 1)[1:]).astype(int))
    shares = []
    for count in counts.tolist():
        accuracy, low, _ = reliability.accuracy_at(confidence[:count])
        # The line reaches 100%, and a task whose classes overlap does not. Its labels' own mistakes show that.
        as_sure = held_out.right[held_out.confidence >= confidence[count - 1]]
        if len(as_sure):
            low = min(low, wilson(float(as_sure.double().mean()), len(held_out))[0])
        least = float(shown[count - 1])
        shares.append(AutomaticShare(confidence=least, share=count / len(order), accuracy=accuracy, low=low))
    return shares


def expect(estimate: Interval, rates: ErrorRates, label_counts: Tensor, unsettled: float) -> Expected:
    """`label_counts` [class] includes the labels that were not cross-validated."""
    held_out = rates.held_out
    names = held_out.classes
    recall = rates.recall(decide(rates.pool, held_out.multilabel), decide(held_out.probabilities, held_out.multilabel))
    majority = _majority(held_out, rates.pool)
    expected = Expected(
        **estimate._asdict(),
        recall=dict(zip(names, recall.tolist(), strict=True)),
        recall_intervals=dict(zip(names, map(wilson, recall.tolist(), rates.positives.tolist()), strict=True)),
        catch={name: rates.recall_threshold(place) for place, name in enumerate(names)},
        majority=majority,
        labels=dict(zip(names, label_counts.tolist(), strict=True)),
        random_labels=int(held_out.random.sum()),
        unsettled=unsettled,
    )
    if estimate.low > majority:
        expected.more_labels_help = "likely" if unsettled > _SETTLED else "unlikely"
    expected.warnings = _warnings(expected, held_out)
    return expected


def _majority(held_out: OutOfFold, pool: Tensor) -> float:
    """The accuracy of always giving the commonest answer."""
    drawn = as_marks(held_out.targets, len(held_out.classes))[held_out.random]
    if held_out.multilabel:
        sample = drawn if len(drawn) else held_out.targets
        return int(sample.unique(dim=0, return_counts=True)[1].max()) / len(sample)
    shares = (drawn.sum(dim=0) + WORTH_OF_MODEL * pool.mean(dim=0)) / (len(drawn) + WORTH_OF_MODEL)
    return float(shares.max())


def _warnings(expected: Expected, held_out: OutOfFold) -> list[str]:
    warnings = []
    if expected.low <= expected.majority:
        verdict = "is no better" if expected.accuracy <= expected.majority else "may be no better"
        answer = "giving the commonest answer" if held_out.multilabel else "guessing the largest class"
        warnings.append(f"The classifier {verdict} than always {answer} (about {expected.majority:.0%} right).")

    if expected.accuracy - expected.low > _ROUGH:
        warnings.append(
            f"That is a rough figure: from {len(held_out):,} labels it can be "
            f"{100 * (expected.accuracy - expected.low):.0f} points too high. Plan with the lower end, or add labels."
        )

    validated = as_marks(held_out.targets, len(held_out.classes)).sum(dim=0).tolist()
    few = []
    for (name, total), count in zip(expected.labels.items(), validated, strict=True):
        if count < _FEW_LABELS:
            few.append(f"{name} ({count})" if count == total else f"{name} ({count} outside batches, of {total})")
    if few:
        warnings.append(f"These classes have too few labels for their recall to be known: {listing(few)}.")

    unrecorded = int((held_out.chosen_by == "").sum())
    if unrecorded:
        which = "The labels" if unrecorded == len(held_out) else f"{unrecorded:,} of the labels"
        warnings.append(
            f"{which} have no chosen_by, so they are taken as a random sample. If they were picked by eye, expect less."
        )
    if expected.random_labels < min(_FEW_RANDOM, len(held_out)):
        warnings.append(
            f"Only {expected.random_labels} of the labels were drawn at random, so little checks the expected accuracy."
        )
    return warnings


def _terms(confidence: Tensor) -> np.ndarray:
    return torch.stack([torch.ones(len(confidence)), confidence.double().logit(1e-4)], dim=1).numpy()


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))
