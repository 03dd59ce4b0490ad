"""`--threshold` and `--min-accuracy`: the user's word on how probabilities become labels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from augwise.classifiers.metrics import Bounded
from augwise.classifiers.results import AutomaticShare, Expected, OperatingPoint
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.targets import as_marks
from augwise.classifiers.thresholds import confidence_in
from augwise.errors import InputError, unknown

ThresholdOption = str | Sequence[str] | Mapping[str, float] | None


@dataclass(frozen=True)
class DecisionRule:
    """What is None stays as the classifier has it."""

    thresholds: dict[str, float] | None = None
    min_accuracy: float | None = None

    @classmethod
    def parse(cls, threshold: ThresholdOption, min_accuracy: float | None) -> DecisionRule:
        if min_accuracy is not None and not 0 < min_accuracy < 1:
            raise InputError(f"--min-accuracy cannot be {min_accuracy:g}. Give a share between 0 and 1, such as 0.98.")
        if threshold is None:
            return cls(None, min_accuracy)
        if isinstance(threshold, Mapping):
            threshold = [f"{name}={value}" for name, value in threshold.items()]
        texts = [threshold] if isinstance(threshold, str) else threshold
        return cls(dict(_parse_threshold(text) for text in texts if text.lower() != "none"), min_accuracy)

    @property
    def is_given(self) -> bool:
        return self.thresholds is not None or self.min_accuracy is not None

    def check(self, classes: Sequence[str]) -> None:
        for name in self.thresholds or ():
            if name not in classes:
                raise unknown("class", name, classes)

    def applied_to(self, classifier: Classifier, probabilities: Tensor) -> Classifier:
        """A classifier that obeys it. `probabilities` are of images like those that its expected accuracy is for."""
        info = classifier.info.model_copy(deep=True)
        self.check(info.classes)
        if self.thresholds is not None:
            info.thresholds = self.thresholds
        if self.min_accuracy is not None:
            info.min_accuracy = self.min_accuracy
        if info.min_accuracy is not None:
            if info.automatic_shares is None:
                raise InputError(
                    "This classifier does not know how accurate its surest answers are, which --min-accuracy needs. "
                    "Fit it on more labels, or again if an earlier version saved it."
                )
            info.automatic = largest_share(info.automatic_shares, info.min_accuracy)
        # The examples of format version 2 are images' own embeddings, which no new file holds.
        changed = Classifier(
            info,
            classifier.weight,
            classifier.bias,
            classifier.mean,
            reference=classifier.reference,
            spread=classifier.spread,
            close_up=classifier.close_up,
        )
        if info.expected is not None and info.thresholds != classifier.info.thresholds:
            before, after = classifier.decide(probabilities), changed.decide(probabilities)
            _move_expected(info.expected, info, probabilities, before, after)
        return changed


def operating_point_at(points: list[OperatingPoint], threshold: float) -> OperatingPoint:
    """Between two tabled thresholds the rates are interpolated, and the interval reaches over both."""
    tabled = np.array([point.threshold for point in points])
    below = points[max(0, int(tabled.searchsorted(threshold, "right")) - 1)]
    above = points[min(len(points) - 1, int(tabled.searchsorted(threshold)))]
    misses = np.interp(threshold, [0, *tabled, 1], [0, *(point.misses.value for point in points), 1])
    alarms = np.interp(threshold, [0, *tabled, 1], [1, *(point.false_alarms.value for point in points), 0])
    lower, higher = threshold < tabled[0], threshold > tabled[-1]
    return OperatingPoint(
        threshold=threshold,
        misses=Bounded(value=misses, low=0 if lower else below.misses.low, high=1 if higher else above.misses.high),
        false_alarms=Bounded(
            value=alarms, low=0 if higher else above.false_alarms.low, high=1 if lower else below.false_alarms.high
        ),
    )


def _parse_threshold(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not name or not 0 < value < 1:
        raise InputError(
            f"Cannot understand --threshold {text}. Write CLASS=P with P between 0 and 1, as in crack=0.2."
        )
    return name.strip(), value


def largest_share(shares: list[AutomaticShare], min_accuracy: float) -> AutomaticShare:
    """Even the lower end of its interval has that accuracy. If none has, every answer is unsure."""
    safe = [each for each in shares if each.low >= min_accuracy]
    if not safe:
        return AutomaticShare(confidence=1, share=0, accuracy=0, low=0)
    return safe[-1].model_copy(update={"confidence": 0.0}) if safe[-1].share == 1 else safe[-1]


def _move_expected(
    expected: Expected, info: ClassifierInfo, probabilities: Tensor, before: Tensor, after: Tensor
) -> None:
    """In place, by as much as the probabilities say that the answers `after` are better than those `before`."""
    gain = float((confidence_in(after, probabilities) - confidence_in(before, probabilities)).mean())
    moved = np.clip(np.array([expected.accuracy, expected.low, expected.high]) + gain, 0, 1)
    expected.accuracy, expected.low, expected.high = moved.tolist()

    count = len(info.classes)
    newly_given = as_marks(after, count).float() - as_marks(before, count).float()
    gains = (probabilities * newly_given).sum(dim=0) / probabilities.sum(dim=0).clamp(min=1e-9)
    points = info.operating_points or {}
    for name, gain in zip(info.classes, gains.tolist(), strict=True):
        recall, low, high = np.clip(np.array([expected.recall[name], *expected.recall_intervals[name]]) + gain, 0, 1)
        if name in info.thresholds and name in points:
            misses = operating_point_at(points[name], info.thresholds[name]).misses
            recall, low, high = 1 - misses.value, 1 - misses.high, 1 - misses.low
        expected.recall[name] = float(recall)
        expected.recall_intervals[name] = (float(low), float(high))
