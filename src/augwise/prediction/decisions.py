"""`--threshold` and `--min-accuracy`: the user's word on how probabilities become labels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from augwise.classifiers.metrics import Bounded
from augwise.classifiers.results import AutomaticShare, OperatingPoint, Validation
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.targets import Number, Target
from augwise.classifiers.validation import validate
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

    def check(self, classes: Sequence[str], target: Target) -> None:
        if isinstance(target, Number) and (self.thresholds or self.min_accuracy):
            raise InputError(
                f"--threshold and --min-accuracy are for classes, and this is a {target.task}. Leave them out, and "
                "compare the columns low and high with your limit."
            )
        for name in self.thresholds or ():
            if name not in classes:
                raise unknown("class", name, classes)

    def applied_to(self, classifier: Classifier) -> Classifier:
        """A classifier that obeys it, with the figures of its new answers. They depend on no folder."""
        old = classifier.info
        self.check(old.classes, old.target)
        thresholds = old.thresholds if self.thresholds is None else self.thresholds
        min_accuracy = self.min_accuracy or old.min_accuracy
        if classifier.evidence is not None:
            figures = validate(classifier.evidence, thresholds)
        else:
            figures = old.figures if thresholds == old.thresholds else _whatever_the_thresholds(old)
        shares = figures.automatic_shares
        rules = {
            "thresholds": thresholds,
            "min_accuracy": min_accuracy,
            "automatic": largest_share(shares, min_accuracy) if shares and min_accuracy else None,
            "part_weights": old.part_weights,
        }
        return classifier.with_info(ClassifierInfo(**dict(old) | dict(figures) | rules))


AS_IT_IS = DecisionRule()


def _whatever_the_thresholds(old: Validation) -> Validation:
    """The figures that still hold. A threshold only changes an answer to one of a confidence under one half."""
    surest = [each for each in old.automatic_shares or () if each.confidence > 0.5 and each.share < 1]
    return Validation(task=old.task, operating_points=old.operating_points, automatic_shares=surest or None)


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
