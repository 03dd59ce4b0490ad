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


def objects_of(mask: np.ndarray, numbers: Iterable[int]) -> list[Object]:
    """Of these classes: the regions whose pixels touch, at a side or a corner."""
    found = []
    for number in numbers:
        regions, _ = ndimage.label(mask == number, _WITH_CORNERS)
        for region, box in enumerate(ndimage.find_objects(regions), 1):
            found.append(_measured(number, regions[box] == region, box[0].start, box[1].start))
    return found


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
