"""What counts as an object: how small it may be, and in which classes touching ones are parted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from augwise.segmentation.objects import Object, objects_of, parted, regions_of

# By default a region is a speck if it has less than this share of a patch's area.
SPECK = 1 / 16
_FEWEST_ALONE = 20
# Sizes are alike within this factor.
_ALIKE = 2.0


class Counting(BaseModel):
    smallest: int  # in pixels
    separate: list[int]  # class numbers

    def objects(self, mask: np.ndarray, class_count: int) -> list[Object]:
        return objects_of(mask, range(class_count), self.smallest, self.separate)

    def counts(self, mask: np.ndarray, class_count: int) -> np.ndarray:
        return np.bincount([each.number for each in self.objects(mask, class_count)], minlength=class_count)


def are_clumped(masks: Sequence[np.ndarray], smallest: int) -> bool:
    """Whether these masks of one class show things of one size, such as cells or seeds, of which some touch.

    Then many regions are single and alike, and the parts of the others are like those too.
    """
    alone: list[int] = []
    parts: list[int] = []
    for mask in masks:
        for inside, _, _ in regions_of(mask, smallest):
            areas = np.bincount(parted(inside)[inside])[1:]
            (alone if len(areas) == 1 else parts).extend(areas)
    if len(alone) < _FEWEST_ALONE or not parts:
        return False
    small, usual, large = np.quantile(alone, [0.25, 0.5, 0.75])
    # By area, so that the few parts of a wide background outweigh its crumbs.
    usual_part = np.quantile(parts, 0.5, weights=parts, method="inverted_cdf")
    return bool(large < _ALIKE * small and usual / _ALIKE < usual_part < usual * _ALIKE)
