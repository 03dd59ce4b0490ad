"""An image that is a part of a larger one: a scene's tile, a close-up, a film's frame or a volume's slice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from augwise.data.catalog import File

# The groups that every tile or page has, without a table.
GROUPINGS = ("scene", "block", "file")
# Those that a file's path may hold.
PATH_GROUPINGS = ("folder", "folder2", "folder3", "prefix", "prefix2", "prefix3")
# Enough for five folds and an interval, and few enough that most of a tile's neighbours lie in its own block.
_BLOCKS = 36


@dataclass(frozen=True)
class Parent:
    name: str  # its path below DATA
    height: int
    width: int


@dataclass(frozen=True)
class Stack(Parent):
    """A volume, a video or another file of several pages."""

    times: Mapping[int, float] = field(compare=False)  # by page, the seconds since a film's first frame


class Part(NamedTuple):
    """A box in its parent's pixels, on one of its pages if it has several."""

    parent: Parent
    top: float
    left: float
    height: float
    width: float
    page: int | None = None

    @property
    def box(self) -> tuple[float, float, float, float]:
        """Its top, left, height and width, as shares of the parent."""
        height, width = self.parent.height, self.parent.width
        return self.top / height, self.left / width, self.height / height, self.width / width

    @property
    def window(self) -> tuple[range, range]:
        """The rows and columns of the parent's pixels that it touches."""
        rows = range(math.floor(self.top), math.ceil(self.top + self.height))
        return rows, range(math.floor(self.left), math.ceil(self.left + self.width))

    @property
    def time(self) -> float | None:
        return self.parent.times.get(self.page or 0) if isinstance(self.parent, Stack) else None

    @property
    def path(self) -> str:
        """A tile's includes the side, so that a label is never taken for that of a larger or smaller tile."""
        place = f"/x{self.left}_y{self.top}_{self.parent.side}px" if isinstance(self.parent, Grid) else ""
        return self.parent.name + ("" if self.page is None else f"/page{self.page}") + place


# For each image, the part that it is, or None if it is a whole file. None if all are.
Parts = Sequence[Part | None] | None


@dataclass(frozen=True)
class Grid(Parent):
    """A scene in square tiles from its top left corner. The last row and column are moved inwards, to be whole."""

    side: int
    file: File

    @property
    def rows(self) -> int:
        return math.ceil(self.height / self.side)

    @property
    def columns(self) -> int:
        return math.ceil(self.width / self.side)

    @property
    def count(self) -> int:
        return self.rows * self.columns

    def tile(self, number: int) -> Part:
        """They are numbered row by row."""
        row, column = divmod(number, self.columns)
        height, width = min(self.side, self.height), min(self.side, self.width)
        top, left = min(row * self.side, self.height - height), min(column * self.side, self.width - width)
        return Part(self, top, left, height, width)

    def cell(self, tile: Part) -> tuple[int, int]:
        """Its row and column."""
        return math.ceil(tile.top / self.side), math.ceil(tile.left / self.side)

    def block(self, tile: Part) -> str:
        """The name of the region that it lies in. The regions are about square."""
        row, column = self.cell(tile)
        side = max(2.0, math.sqrt(self.count / _BLOCKS))  # in tiles
        down = math.ceil(self.rows / side)
        across = math.ceil(self.columns / side)
        return f"{self.name}/r{row * down // self.rows}c{column * across // self.columns}"


def stack_of(part: Part | None) -> Stack | None:
    return part.parent if part and isinstance(part.parent, Stack) else None


def has_pages(parts: Parts) -> bool:
    return any(map(stack_of, parts or ()))


def grids_of(parts: Parts) -> list[Grid]:
    """The scenes that some of the parts are tiles of."""
    parents = {id(part.parent): part.parent for part in parts or () if part}
    return [parent for parent in parents.values() if isinstance(parent, Grid)]
