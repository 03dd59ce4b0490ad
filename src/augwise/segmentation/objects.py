"""From a mask to its objects, with their boxes and sizes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from augwise.storage.tables import path_cell, text_cell, write_csv

COLUMNS = ("path", "class", "area", "x", "y", "left", "top", "width", "height", "length", "breadth")
_WITH_CORNERS = np.ones((3, 3), bool)


class Object(NamedTuple):
    """In the pixels of the upright file."""

    number: int  # of its class
    area: int
    x: float  # its centre
    y: float
    left: int
    top: int
    width: int
    height: int
    length: float  # the axes of the ellipse that has its second moments
    breadth: float


def objects_of(
    mask: np.ndarray, numbers: Iterable[int], smallest: int = 0, separate: Collection[int] = ()
) -> list[Object]:
    """Of these classes: the regions whose pixels touch, at a side or a corner, and that have the `smallest` area.

    In the classes to `separate`, a region is first parted into the round things that it is made of.
    """
    found = []
    for number in numbers:
        for inside, top, left in regions_of(mask == number, smallest):
            if number not in separate:
                found.append(_measured(number, inside, top, left))
                continue
            parts = parted(inside)
            for part, box in enumerate(ndimage.find_objects(parts), 1):
                found.append(_measured(number, parts[box] == part, top + box[0].start, left + box[1].start))
    return [each for each in found if each.area >= smallest]


def regions_of(marked: np.ndarray, smallest: int = 0) -> Iterator[tuple[np.ndarray, int, int]]:
    """Each one's pixels within its box, and that box's top and left."""
    regions, _ = ndimage.label(marked, _WITH_CORNERS)
    for region, box in enumerate(ndimage.find_objects(regions), 1):
        if (inside := regions[box] == region).sum() >= smallest:
            yield inside, box[0].start, box[1].start


def parted(inside: np.ndarray) -> np.ndarray:
    """Numbers from 1 for the parts of a region, and 0 outside it.

    A part lies around a peak of the distance from the outline. A peak within the circle of a higher one is not counted.
    """
    depths = ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
    smooth = ndimage.gaussian_filter(depths, 1, mode="constant")
    peaks = np.argwhere(inside & (smooth == ndimage.maximum_filter(smooth * inside, 3)))
    peaks = peaks[np.argsort(-smooth[*peaks.T], kind="stable")]
    centres = np.zeros(inside.shape, np.int32)
    count = 0
    while len(peaks):
        count += 1
        centres[*peaks[0]] = count
        peaks = peaks[np.hypot(*(peaks - peaks[0]).T) > depths[*peaks[0]]]
    nearest = ndimage.distance_transform_edt(centres == 0, return_distances=False, return_indices=True)
    return centres[*nearest] * inside


def _measured(number: int, inside: np.ndarray, top: int, left: int) -> Object:
    height, width = inside.shape
    in_rows, in_columns = inside.sum(axis=1), inside.sum(axis=0)
    area = int(in_rows.sum())
    y, x = np.arange(height) @ in_rows / area, np.arange(width) @ in_columns / area
    down, across = np.arange(height) - y, np.arange(width) - x
    yy, xx = down**2 @ in_rows / area, across**2 @ in_columns / area
    xy = np.einsum("yx,y,x", inside, down, across) / area
    gap = math.hypot((xx - yy) / 2, xy)
    # A pixel is a square, whose own variance is a twelfth.
    length, breadth = (4 * math.sqrt((xx + yy) / 2 + sign * gap + 1 / 12) for sign in (1, -1))
    return Object(number, area, float(left + x), float(top + y), left, top, width, height, length, breadth)


def write_objects(path: Path, by_image: Iterable[tuple[str, Collection[Object]]], classes: Sequence[str]) -> None:
    """`by_image` has each image's path and objects. It may be a generator, and then no row is kept in memory."""

    def rows() -> Iterator[tuple[object, ...]]:
        for image, objects in by_image:
            for number, *measures in objects:
                yield path_cell(image), text_cell(classes[number]), *(round(each, 1) for each in measures)

    write_csv(path, COLUMNS, rows())
