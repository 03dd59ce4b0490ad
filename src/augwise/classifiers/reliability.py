"""What to expect of a classifier on the images that have no label.

Suggested labels are no random sample: they are typical at first and hard later, so their own accuracy misleads. But
they do show how often an answer of a given confidence is right, and every unlabelled image has a confidence. Labels
that were drawn at random anchor that relation, and the others may deviate from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.evidence import SUGGESTED, Evidence
from augwise.classifiers.metrics import Bounded, Estimate, Z, effective_count, wilson
from augwise.classifiers.results import AutomaticShare, OperatingPoint, RecallThreshold
from augwise.labels.chosen_by import RANDOM, UNCERTAIN, USER

CAUGHT = 0.95  # the share of a class that its recommended threshold finds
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
_SHARE_STEPS = 40  # at which the accuracy of the surest answers is given
_WORTH_OF_MODEL = 20  # a share that the probabilities imply counts as so many random labels
_WORTH_OF_SUGGESTED = 0.5  # of a suggested label beside a random one, in the width of an interval
_TABLED = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)  # the thresholds whose errors are always given
_DECIMALS = 6  # of a probability in the table of predictions


class Interval(NamedTuple):
    accuracy: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> Interval:
        accuracy, low, high = values.clip(0, 1).tolist()
        return cls(accuracy, min(low, accuracy), max(high, accuracy))


@dataclass(frozen=True)
class Outcomes:
    """The evidence, when the answers are given under some `thresholds` [class]."""

    evidence: Evidence
    thresholds: Tensor | None = None

    def answers(self, logits: Tensor) -> Tensor:
        return self.evidence.target.answers(logits, self.thresholds)

    def confidence(self, logits: Tensor, temperature: float = 1) -> Tensor:
        target = self.evidence.target
        return target.confidence(target.probabilities(logits * temperature), self.answers(logits))

    def are_right(self, logits: Tensor, truth: Tensor) -> Tensor:
        """[image, repeat]"""
        return self.evidence.target.score(self.answers(logits), truth[:, None])

    @cached_property
    def right(self) -> Tensor:
        return self.are_right(self.evidence.logits, self.evidence.truth)

    @cached_property
    def independence(self) -> float:
        """As how much of an independent image each labelled one counts."""
        return effective_count(self.right, self.evidence.groups) / len(self.evidence)

    @property
    def of_labels(self) -> Estimate:
        return Estimate.of(self.right, self.evidence.groups)

    @cached_property
    def accuracy(self) -> Interval:
        """On the unlabelled images. Without any, it is that of the labels themselves."""
        evidence = self.evidence
        if len(evidence.pool):
            found = self.accuracy_of(evidence.pool)
        else:
            found = Interval(self.of_labels.accuracy, self.of_labels.low, self.of_labels.high)
        return Interval.of(np.add(found, evidence.info.allowance))

    def accuracy_of(self, logits: Tensor) -> Interval:
        """Of the answers to images that have these logits."""
        likeliest = self._likeliest
        line, covariance = likeliest._line
        terms = likeliest._terms(logits)
        chances = _sigmoid(terms @ line)
        # An answer that a threshold has changed gets its share of the chance that the likeliest one is wrong.
        changed = ~self.evidence.target.score(self.answers(logits), likeliest.answers(logits)).numpy()
        part = (self.confidence(logits) / (1 - likeliest.confidence(logits)).clamp(min=1e-6)).clamp(max=1).numpy()
        accuracy = float(np.where(changed, part * (1 - chances), chances).mean().clip(1e-6, 1 - 1e-6))
        # Three variances in log odds.
        spread = accuracy * (1 - accuracy)
        gradient = np.where(changed, -part, 1) * chances * (1 - chances) @ terms / len(terms) / spread
        of_line = gradient @ covariance @ gradient
        of_suggestions = (_ADDED_DOUBT * (~self.evidence.random).mean()) ** 2
        of_luck = min(1.0, 1 / (len(terms) * spread))
        half = Z * np.sqrt(of_line + of_suggestions + of_luck)
        low, high = _sigmoid(np.log(accuracy / (1 - accuracy)) + np.array([-half, half]))
        # However sure the classifier is, about this share of the images may be of a kind that no label has met.
        unmet = 1 / len(self.evidence)
        return Interval.of(np.array([accuracy, low * self._checked_share(logits) - unmet, high]))

    @cached_property
    def _likeliest(self) -> Outcomes:
        return self if self.thresholds is None else Outcomes(self.evidence)

    def _checked_share(self, logits: Tensor) -> float:
        """No label vouches for an answer that names a class without labels."""
        evidence = self.evidence
        unchecked = torch.from_numpy(np.isin(evidence.classes, evidence.info.unchecked))
        return 1 - float(self._marks(logits)[:, unchecked].any(dim=1).double().mean())

    def _marks(self, logits: Tensor) -> Tensor:
        return self.evidence.target.marks(self.answers(logits), len(self.evidence.classes))

    def _terms(self, logits: Tensor) -> np.ndarray:
        log_odds = self.confidence(logits, self.evidence.info.temperature).flatten().double().logit(1e-4)
        return np.column_stack([np.ones(len(log_odds)), log_odds.numpy()])

    @cached_property
    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        """From the log odds of a confidence to those of being right: an intercept and a slope, and their covariance.

        By Bayesian logistic regression, in Laplace's approximation.
        """
        evidence = self.evidence
        kinds = np.where(np.isin(evidence.chosen_by, SUGGESTED), evidence.chosen_by, USER)
        kinds = np.where(evidence.random, RANDOM, kinds)
        other_kinds = sorted(set(kinds) - {RANDOM})
        repeats = self.right.shape[1]
        marks = np.repeat(kinds, repeats)[:, None] == np.array(other_kinds, str)
        design = np.column_stack([self._terms(evidence.logits), marks])
        outcomes = self.right.flatten().numpy()

        # Repeats of one image are no more evidence, nor wholly are images of one group. The confidence was calibrated
        # on these same labels, so the prior is no more evidence either.
        weight = self.independence / repeats
        deviations = [_INTERCEPT, _SLOPE, *(_FREELY_CHOSEN if kind == USER else _SUGGESTED for kind in other_kinds)]
        precision = self.independence * np.diag(np.array(deviations) ** -2)
        calibrated = np.eye(len(deviations))[1]  # a slope of 1, and nothing else
        found = calibrated.copy()
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(design @ found)
            curvature = weight * (design.T * chances * (1 - chances)) @ design + precision
            gradient = weight * design.T @ (outcomes - chances) - precision @ (found - calibrated)
            found += np.linalg.solve(curvature, gradient).clip(-0.5, 0.5)
        line = found[:2] * [1, 1 + _STEEPER * (kinds == UNCERTAIN).mean()]
        return line, _SHARED_VARIANCE * np.linalg.inv(curvature)[:2, :2]

    def automatic_shares(self) -> list[AutomaticShare]:
        """The accuracy of the surest answers."""
        evidence = self.evidence
        confidence, order = self.confidence(evidence.sample).sort(descending=True, stable=True)
        of_labels = self.confidence(evidence.logits)
        counts = np.unique(np.ceil(np.linspace(0, len(order), _SHARE_STEPS + 1)[1:]).astype(int))
        shares = []
        for count in counts.tolist():
            least = float(confidence[count - 1])
            accuracy, low, _ = self.accuracy_of(evidence.sample[order[:count]])
            # The line reaches 100%, and a task whose classes overlap does not. Its labels' own mistakes show that.
            as_sure = self.right[of_labels >= least]
            if len(as_sure):
                low = min(low, wilson(float(as_sure.double().mean()), len(evidence))[0])
            shares.append(AutomaticShare(confidence=least, share=count / len(order), accuracy=accuracy, low=low))
        return shares

    # Rates of one class come from the probabilities of the unlabelled images, and the random labels correct them.

    @cached_property
    def _sample(self) -> Tensor:
        return self.evidence.target.probabilities(self.evidence.sample)

    @cached_property
    def _labelled(self) -> Tensor:
        return self.evidence.target.probabilities(self.evidence.logits)

    @cached_property
    def shares(self) -> Tensor:
        """[class]: how many of the images have it."""
        drawn = self.evidence.marks[self.evidence.random]
        return (drawn.sum(dim=0) + _WORTH_OF_MODEL * self._sample.mean(dim=0)) / (len(drawn) + _WORTH_OF_MODEL)

    def recall(self) -> list[tuple[float, tuple[float, float]]]:
        """Of each class, with its interval."""
        evidence = self.evidence
        rates = self._rate(self._marks(evidence.sample), self._sample, self._marks(evidence.logits), evidence.marks)
        pairs = zip(rates.tolist(), self._worth(evidence.marks).tolist(), evidence.marks.any(dim=0), strict=True)
        return [(rate, wilson(rate, count) if has_labels else (0, 1)) for rate, count, has_labels in pairs]

    def operating_points(self, place: int, *more_thresholds: float) -> list[OperatingPoint]:
        thresholds = sorted({*_TABLED, *more_thresholds})
        sample, present = self._sample[:, [place]], self.evidence.marks[:, [place]]
        in_sample, in_labels = (
            each[..., [place]] >= torch.tensor(thresholds) for each in (self._sample, self._labelled)
        )
        misses = _bounded(self._rate(~in_sample, sample, ~in_labels, present), self._worth(present))
        false_alarms = _bounded(self._rate(in_sample, 1 - sample, in_labels, ~present), self._worth(~present))
        rows = zip(thresholds, misses, false_alarms, strict=True)
        return [OperatingPoint(threshold=at, misses=missed, false_alarms=alarms) for at, missed, alarms in rows]

    def recall_threshold(self, place: int) -> RecallThreshold:
        """It must hold both by the probabilities and for the class's held-out labels."""
        ascending = np.sort(self._sample[:, place].double().numpy())
        threshold = ascending[ascending.cumsum().searchsorted((1 - CAUGHT) * ascending.sum())]
        labelled = self._labelled[self.evidence.marks[:, place], :, place].flatten().numpy()
        if len(labelled):
            threshold = min(threshold, np.quantile(labelled, 1 - CAUGHT, method="lower"))
        threshold = math.floor(float(threshold) * 10**_DECIMALS) / 10**_DECIMALS
        taken = ascending[ascending >= threshold]
        return RecallThreshold(threshold=threshold, flagged=len(taken) / len(ascending), precision=taken.mean())

    def _rate(self, in_sample: Tensor, chances: Tensor, in_labels: Tensor, members: Tensor) -> Tensor:
        """[class]: how often an event befalls the members of a set.

        `in_sample` and `in_labels` say where it occurs. An image of the sample is a member by its `chances`.
        """
        implied = (chances * in_sample).sum(dim=0) / chances.sum(dim=0).clamp(min=1e-9)
        drawn = members[self.evidence.random]
        seen = (in_labels[self.evidence.random].float().mean(dim=1) * drawn).sum(dim=0)
        return ((seen + _WORTH_OF_MODEL * implied) / (drawn.sum(dim=0) + _WORTH_OF_MODEL)).clamp(0, 1)

    def _worth(self, members: Tensor) -> Tensor:
        """[class]: as how many independent labels the members count."""
        random = self.evidence.random
        count = members[random].sum(dim=0) + _WORTH_OF_SUGGESTED * members[~random].sum(dim=0)
        return (count * self.independence).clamp(min=0.5)


def _bounded(rates: Tensor, count: Tensor) -> Iterator[Bounded]:
    """Wilson's intervals, widened by a label either way, since a rate near 0 rests on very few."""
    labels = float(count)
    for value in rates.tolist():
        low = wilson(max(0, value - 1 / labels), labels)[0]
        high = wilson(min(1, value + 1 / labels), labels)[1]
        yield Bounded(value=value, low=min(low, value), high=high)


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))
