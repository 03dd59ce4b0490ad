"""Where the tiles of a scene lie."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# The groups that every tile has, without a table.
GROUPINGS = ("scene", "block")
# Enough for five folds and an interval, and few enough that most of a tile's neighbours lie in its own block.
_BLOCKS = 36


@dataclass(frozen=True)
class Grid:
    """Square tiles from the top left corner. The last row and column are moved inwards, so that they are whole."""

    scene: str  # its path below DATA
    file: Path
    height: int
    width: int
    side: int

    @property
    def rows(self) -> int:
        return math.ceil(self.height / self.side)

    @property
    def columns(self) -> int:
        return math.ceil(self.width / self.side)

    def __len__(self) -> int:
        return self.rows * self.columns

    def tile(self, number: int) -> Tile:
        """They are numbered row by row."""
        return Tile(self, *divmod(number, self.columns))


class Tile(NamedTuple):
    grid: Grid
    row: int
    column: int

    @property
    def top(self) -> int:
        return max(0, min(self.row * self.grid.side, self.grid.height - self.grid.side))

    @property
    def left(self) -> int:
        return max(0, min(self.column * self.grid.side, self.grid.width - self.grid.side))

    @property
    def window(self) -> tuple[range, range]:
        """The rows and columns of the scene's pixels."""
        bottom = min(self.top + self.grid.side, self.grid.height)
        right = min(self.left + self.grid.side, self.grid.width)
        return range(self.top, bottom), range(self.left, right)

    @property
    def path(self) -> str:
        """It includes the side, so that a label is never taken for that of a larger or smaller tile."""
        return f"{self.grid.scene}/x{self.left}_y{self.top}_{self.grid.side}px"

    @property
    def block(self) -> str:
        """The name of the part of the scene that it lies in. The parts are about square."""
        grid = self.grid
        side = max(2.0, math.sqrt(len(grid) / _BLOCKS))  # in tiles
        down = math.ceil(grid.rows / side)
        across = math.ceil(grid.columns / side)
        return f"{grid.scene}/r{self.row * down // grid.rows}c{self.column * across // grid.columns}"
