"""What a source of images holds, before any of them is decoded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

Value = TypeVar("Value")

SPLIT_NAMES = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "unlabeled": "unlabeled",
    "unlabelled": "unlabeled",
}


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # [height, width, channel]: uint8, uint16 or float32
    native_shape: tuple[int, int]
    remark: str = ""


class UnreadableError(Exception):
    """One image cannot be used. The message is the reason."""


@dataclass(frozen=True)
class Catalog:
    name: str
    ids: list[str]
    splits: list[str]
    # Per column, each image's class name or None. The first column is the default target.
    columns: dict[str, list[str | None]]
    # (index, the short side to shrink to) -> the image, or UnreadableError.
    decode: Callable[[int, int], Decoded]
    notices: list[str] = field(default_factory=list)

    def subset(self, kept: list[int], labelled: bool = False) -> Catalog:
        def some(values: list[Value]) -> list[Value]:
            return [values[index] for index in kept]

        def decode(index: int, side: int) -> Decoded:
            return self.decode(kept[index], side)

        columns = {name: some(labels) for name, labels in self.columns.items() if labelled}
        return Catalog(self.name, some(self.ids), some(self.splits), columns, decode, self.notices)
