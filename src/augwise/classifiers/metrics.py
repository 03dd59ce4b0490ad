"""Scores with their 95% intervals. Weights [draw, image] let a score be bootstrapped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict
from torch import Tensor

Z = 1.96

_DRAWS = 200  # of the bootstrap: enough to place the ends of an interval within a point


def wilson(share: float, images: float) -> tuple[float, float]:
    centre = share + Z**2 / (2 * images)
    half = Z * math.sqrt(share * (1 - share) / images + Z**2 / (4 * images**2))
    return max(0.0, (centre - half) / (1 + Z**2 / images)), min(1.0, (centre + half) / (1 + Z**2 / images))


def variance_of_mean(deviations: np.ndarray, group_ids: np.ndarray) -> float:
    """Taken between the groups, which `group_ids` numbers from 0 without gaps."""
    totals = np.bincount(group_ids, deviations)
    return float(len(totals) / (len(totals) - 1) * np.square(totals).sum() / len(deviations) ** 2)


def effective_count(scores: Tensor, group_ids: np.ndarray | None) -> float:
    """How many independent images would pin the mean of `scores` [image, ...] as well as these groups do.

    The variance is taken between groups, with a correction for having few of them (Korn and Graubard 1998).
    """
    if group_ids is None:
        return len(scores)
    values = scores.double().reshape(len(scores), -1).numpy()
    group_ids = np.unique(group_ids, return_inverse=True)[1]
    groups, mean = int(group_ids.max()) + 1, values.mean()
    if groups < 2 or mean in (0, 1):
        return groups
    # That of one repeat or view: more of them, on the same images, are no more evidence.
    variance = float(np.mean([variance_of_mean(column - mean, group_ids) for column in values.T]))
    count = min(len(values), mean * (1 - mean) / max(variance, 1e-12))
    return float(count * (Z / student(groups - 1)) ** 2)


def student(freedom: int) -> float:
    """The 97.5% point of Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def mean_interval(samples: Tensor, quantile: float = Z) -> tuple[float, float]:
    """Of the mean of independent samples from 0 to 1."""
    half = quantile * float(samples.std()) / math.sqrt(len(samples)) if len(samples) > 1 else 1.0
    return max(0.0, float(samples.mean()) - half), min(1.0, float(samples.mean()) + half)


class Estimate(BaseModel):
    """A fraction of the test images, with its interval."""

    model_config = ConfigDict(frozen=True)

    accuracy: float
    low: float
    high: float
    test_images: int

    @classmethod
    def of(cls, correct: Tensor, group_ids: np.ndarray | None = None, **fields: Any) -> Self:
        """From [image, ...]. Several views of one image count as one in the interval."""
        accuracy = int(correct.sum()) / correct.numel()
        low, high = wilson(accuracy, effective_count(correct, group_ids))
        return cls(accuracy=accuracy, low=low, high=high, test_images=len(correct), **fields)


class Bounded(BaseModel):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: np.ndarray) -> Bounded:
        """From the sample's own value, then the bootstrap's."""
        low, high = np.percentile(draws[1:], (2.5, 97.5))
        return cls(value=draws[0], low=low, high=high)


class FindingScores(BaseModel):
    """A finding that every image has, or none, cannot be scored."""

    positives: int
    auroc: Bounded | None = None
    average_precision: float | None = None


class MultilabelScores(BaseModel):
    """The means are over the findings that can be scored."""

    images: int
    auroc: float | None
    average_precision: float | None
    findings: dict[str, FindingScores]


def bootstrap_weights(group_ids: np.ndarray) -> np.ndarray:
    """The sample itself, then resamples of its groups."""
    group_ids, random = np.unique(group_ids, return_inverse=True)[1], np.random.RandomState(0)
    groups = group_ids.max() + 1
    return np.vstack(
        [np.ones(len(group_ids)), random.multinomial(groups, np.full(groups, 1 / groups), _DRAWS)[:, group_ids]]
    )


def balanced_accuracy(predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[draw]: the mean recall of the classes that the draw has."""
    right = np.array([np.bincount(truth, draw * (predictions == truth)) for draw in weights])
    members = np.array([np.bincount(truth, draw) for draw in weights])
    return (right / members.clip(min=1)).sum(axis=1) / (members > 0).sum(axis=1)


def auroc(scores: np.ndarray, present: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[draw]: the mean area under the ROC curve of the classes in `scores` and `present`, both [image, class].

    Sorting again for every draw would be slow, so a draw adds up each image's influence (DeLong et al. 1988).
    """
    areas = []
    influence = np.zeros(len(scores))
    for column, own in zip(scores.T.copy(), present.T.copy(), strict=True):
        # Mann and Whitney's statistic: scikit-learn's roc_auc_score is too slow for a thousand classes.
        beaten = _share_below(column[own], column[~own])
        beaten_by = 1 - _share_below(column[~own], column[own])
        area = beaten.mean()
        influence[own] += (beaten - area) / own.sum()
        influence[~own] += (beaten_by - area) / (~own).sum()
        areas.append(area)
    return (np.mean(areas) + (weights - 1) @ influence / len(areas)).clip(0, 1)


def confusion_matrix(truth: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """[true class, predicted class]"""
    cells = truth * class_count + predictions
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def multilabel_scores(
    logits: Tensor, present: Tensor, classes: Sequence[str], group_ids: np.ndarray | None = None
) -> MultilabelScores:
    """From `logits` [image, finding], or [image, repeat, finding] for a mean over repeats."""
    from sklearn.metrics import average_precision_score

    repeats = logits.reshape(len(logits), -1, len(classes)).transpose(0, 1).numpy()
    weights = bootstrap_weights(np.arange(len(logits)) if group_ids is None else group_ids)
    findings = {}
    for place, name in enumerate(classes):
        own = present[:, place].numpy()
        found = findings[name] = FindingScores(positives=int(own.sum()))
        if 0 < found.positives < len(own):
            areas = [auroc(each[:, [place]], own[:, None], weights) for each in repeats]
            found.auroc = Bounded.of(np.mean(areas, axis=0))
            found.average_precision = float(np.mean([average_precision_score(own, each[:, place]) for each in repeats]))
    scored = [(found.auroc.value, found.average_precision) for found in findings.values() if found.auroc]
    area, precision = np.array(scored).mean(axis=0) if scored else (None, None)
    return MultilabelScores(images=len(logits), auroc=area, average_precision=precision, findings=findings)


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))
