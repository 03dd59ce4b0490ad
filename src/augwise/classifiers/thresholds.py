"""From probabilities to labels, and the misses and false alarms to expect at each threshold."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import OutOfFold
from augwise.classifiers.intervals import effective_count, wilson
from augwise.classifiers.metrics import Bounded
from augwise.classifiers.results import OperatingPoint, RecallThreshold
from augwise.classifiers.targets import as_marks

CAUGHT = 0.95  # the share of a class that its recommended threshold finds
WORTH_OF_MODEL = 20  # a share that the probabilities imply counts as so many random labels
NO_THRESHOLD = -1.0
_TABLED = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)  # the thresholds whose errors are always given
_WORTH_OF_SUGGESTED = 0.5  # of a suggested label beside a random one, in the width of an interval
_DECIMALS = 6  # of a probability in the table of predictions


def decide(probabilities: Tensor, multilabel: bool, thresholds: Tensor | None = None) -> Tensor:
    """Class numbers [...], or booleans [..., finding]. `thresholds` [class] has `NO_THRESHOLD` where none is set.

    A class with a threshold is given exactly when it reaches that; of several that do, the likeliest. Otherwise the
    answer is the likeliest of the classes without one.
    """
    if thresholds is None:
        return probabilities > 0.5 if multilabel else probabilities.argmax(dim=-1)
    is_set = thresholds >= 0
    reached = is_set & (probabilities >= thresholds)
    if multilabel:
        return reached | (~is_set & (probabilities > 0.5))
    # Probabilities lie within 1 of each other, so steps of 2 rank the three cases before them.
    rank = 2 * reached.to(probabilities.dtype) - 2 * (is_set & ~reached).to(probabilities.dtype)
    return (probabilities + rank).argmax(dim=-1)


def confidence_in(answers: Tensor, probabilities: Tensor) -> Tensor:
    """[image]: the probability that the answer is wholly right."""
    if answers.ndim == 2:
        return torch.where(answers, probabilities, 1 - probabilities).prod(dim=1)
    return probabilities.gather(1, answers[:, None])[:, 0]


@dataclass(frozen=True)
class ErrorRates:
    """Each rate is what the probabilities imply, and the more so what the random labels show, the more there are."""

    held_out: OutOfFold
    pool: Tensor  # [image, class]: the probabilities of a sample of the images that the rates are for

    @cached_property
    def _present(self) -> Tensor:
        """[labelled image, class]"""
        return as_marks(self.held_out.targets, len(self.held_out.classes))

    @cached_property
    def positives(self) -> Tensor:
        """[class]: as how many independent labels its images count."""
        return self._evidence(self._present)

    @cached_property
    def _negatives(self) -> Tensor:
        return self._evidence(~self._present)

    def recall(self, pool_answers: Tensor, held_out_answers: Tensor) -> Tensor:
        """[class], from the answers for the pool and those for the labelled images in each repeat."""
        count = self.pool.shape[1]
        return self._rate(as_marks(pool_answers, count), self.pool, as_marks(held_out_answers, count), self._present)

    def operating_points(self, place: int, more_thresholds: Iterable[float] = ()) -> list[OperatingPoint]:
        column = [place]
        pool = self.pool[:, column]
        labelled = self.held_out.probabilities[..., column]
        present = self._present[:, column]
        points = []
        for threshold in sorted({*_TABLED, *more_thresholds}):
            misses = self._rate(pool < threshold, pool, labelled < threshold, present)
            false_alarms = self._rate(pool >= threshold, 1 - pool, labelled >= threshold, ~present)
            point = OperatingPoint(
                threshold=threshold,
                misses=_bounded(misses, self.positives[place]),
                false_alarms=_bounded(false_alarms, self._negatives[place]),
            )
            points.append(point)
        return points

    def recall_threshold(self, place: int) -> RecallThreshold:
        """It must hold both by the probabilities and for the class's held-out labels."""
        ascending = np.sort(self.pool[:, place].double().numpy())
        threshold = ascending[ascending.cumsum().searchsorted((1 - CAUGHT) * ascending.sum())]
        labelled = self.held_out.probabilities[self._present[:, place], :, place].mean(dim=1).numpy()
        if len(labelled):
            threshold = min(threshold, np.quantile(labelled, 1 - CAUGHT, method="lower"))
        threshold = math.floor(float(threshold) * 10**_DECIMALS) / 10**_DECIMALS
        taken = ascending[ascending >= threshold]
        return RecallThreshold(threshold=threshold, flagged=len(taken) / len(ascending), precision=taken.mean())

    def _rate(self, in_pool: Tensor, chances: Tensor, in_labels: Tensor, members: Tensor) -> Tensor:
        """[class]: how often an event befalls the members of a set.

        `in_pool` and `in_labels` say where it occurs. A pool image is a member by its `chances`.
        """
        implied = (chances * in_pool).sum(dim=0) / chances.sum(dim=0).clamp(min=1e-9)
        drawn = members[self.held_out.random]
        seen = (in_labels[self.held_out.random].float().mean(dim=1) * drawn).sum(dim=0)
        return ((seen + WORTH_OF_MODEL * implied) / (drawn.sum(dim=0) + WORTH_OF_MODEL)).clamp(0, 1)

    def _evidence(self, members: Tensor) -> Tensor:
        held_out = self.held_out
        count = members[held_out.random].sum(dim=0) + _WORTH_OF_SUGGESTED * members[~held_out.random].sum(dim=0)
        independent = effective_count(held_out.right, held_out.groups) / len(held_out)
        return (count * independent).clamp(min=0.5)


def _bounded(rate: Tensor, count: Tensor) -> Bounded:
    """Wilson's interval, widened by a label either way, since a rate near 0 rests on very few."""
    value = float(rate)
    labels = float(count)
    low = wilson(max(0, value - 1 / labels), labels)[0]
    high = wilson(min(1, value + 1 / labels), labels)[1]
    return Bounded(value=value, low=min(low, value), high=high)
