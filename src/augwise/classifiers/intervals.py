"""95% intervals."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict
from torch import Tensor

Z = 1.96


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
