"""95% intervals."""

from __future__ import annotations

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

Z = 1.96


def wilson(share: float, images: int) -> tuple[float, float]:
    centre = share + Z**2 / (2 * images)
    half = Z * math.sqrt(share * (1 - share) / images + Z**2 / (4 * images**2))
    return max(0.0, (centre - half) / (1 + Z**2 / images)), min(1.0, (centre + half) / (1 + Z**2 / images))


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
    def of(cls, correct: Tensor, **fields: Any) -> Self:
        """From [image, ...]. Several views of one image count as one in the interval."""
        accuracy = int(correct.sum()) / correct.numel()
        low, high = wilson(accuracy, len(correct))
        return cls(accuracy=accuracy, low=low, high=high, test_images=len(correct), **fields)
