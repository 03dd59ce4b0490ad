"""How well predicted masks agree with given ones: in overlap, in area and in the number of objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from augwise.classifiers.metrics import bootstrap_weights
from augwise.segmentation.counting import Counting
from augwise.segmentation.masks import UNMARKED

# A mask is whole if this share of it is marked. Some tools leave a band along each outline.
_WHOLE = 0.8


class ClassScores(BaseModel):
    """The errors are means over the images of the absolute difference, and need whole masks."""

    iou: float
    area_error: float | None = None  # as a share of the image
    count_error: float | None = None


class Scores(BaseModel):
    """Of images that were not learnt from."""

    images: int
    whole_masks: bool  # if not, only strokes were compared, and those seldom lie where mistakes are made
    mean_iou: float  # each class's intersection over union, of all images' pixels together, and then their mean
    low: float  # its 95% interval
    high: float
    classes: dict[str, ClassScores]


class Comparison(NamedTuple):
    """Of one image."""

    confusion: np.ndarray  # [given class, predicted class], in shares of the image
    count_errors: np.ndarray | None  # [class], if its mask is whole

    @classmethod
    def of(cls, given: np.ndarray, predicted: np.ndarray, class_count: int, counting: Counting) -> Comparison:
        compared = (given != UNMARKED) & (predicted != UNMARKED)
        pairs = given[compared].astype(np.uint16) * class_count + predicted[compared]
        confusion = np.bincount(pairs, minlength=class_count**2).reshape(class_count, class_count)
        areas = np.bincount(predicted[predicted != UNMARKED], minlength=class_count)
        if len(pairs) >= _WHOLE * areas.sum():
            counts = [counting.counts(each, class_count) for each in (predicted, given)]
            return cls(confusion / areas.sum(), counts[0] - counts[1])
        # A class's strokes stand for all of its area, which only the prediction tells.
        marked = confusion.sum(axis=1)
        return cls(confusion * (np.maximum(areas, marked) / marked.clip(min=1))[:, None] / areas.sum(), None)


def scores_of(comparisons: Sequence[Comparison], classes: Sequence[str], groups: np.ndarray | None = None) -> Scores:
    """From the whole masks alone, if there are several."""
    is_whole = np.array([each.count_errors is not None for each in comparisons])
    whole = bool(is_whole.all() or is_whole.sum() > 1)
    rows = np.flatnonzero(is_whole | (not whole)).tolist()
    confusions = np.stack([comparisons[row].confusion for row in rows])
    pooled = np.tensordot(bootstrap_weights(np.array(rows) if groups is None else groups[rows]), confusions, axes=1)
    overlaps = pooled.diagonal(axis1=1, axis2=2)
    unions = pooled.sum(axis=1) + pooled.sum(axis=2) - overlaps
    ious = np.ma.masked_where(unions == 0, overlaps) / unions
    means = ious.mean(axis=1).filled(0)
    low, high = np.quantile(means[1:], [0.025, 0.975])

    by_class = {}
    for number in np.flatnonzero(unions[0]).tolist():
        scores = by_class[classes[number]] = ClassScores(iou=ious[0, number])
        if whole:
            area_errors = confusions[:, :, number].sum(axis=1) - confusions[:, number].sum(axis=1)
            count_errors = np.array([comparisons[row].count_errors for row in rows])[:, number]
            scores.area_error = float(np.abs(area_errors).mean())
            scores.count_error = float(np.abs(count_errors).mean())
    return Scores(images=len(rows), whole_masks=whole, mean_iou=means[0], low=low, high=high, classes=by_class)
