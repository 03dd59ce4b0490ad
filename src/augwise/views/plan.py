"""A plan: every parameter of every view, as plain arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from augwise.data.pixels import Pixels
from augwise.errors import InputError
from augwise.views.draw import Draw
from augwise.views.formulas import blur_radius
from augwise.views.ops import OPS, Crop, ops_named

# Boxes are drawn on a square of this side, so that rounding to its pixels moves them little.
_SQUARE = 4096


@dataclass(frozen=True)
class Plan:
    """For each op, [image, view] records. `crop` is always there: it says which pixels a view shows."""

    columns: dict[str, np.ndarray]

    @classmethod
    def clean(cls, shapes: np.ndarray, fraction: float = 1.0) -> Plan:
        """One view of each image, not augmented: `fraction` of its central square."""
        return cls({"crop": Crop.central(shapes, 1, fraction)})

    @property
    def shape(self) -> tuple[int, ...]:
        """(images, views)"""
        return self.columns["crop"].shape

    def __getitem__(self, index: slice | np.ndarray | tuple[slice, slice]) -> Plan:
        """Some of the images, or some of their views."""
        return Plan({op: column[index] for op, column in self.columns.items()})

    def sharing(self, name: str, views: Sequence[int]) -> Plan:
        """These views get view 0's parameters for the op, or group of ops, and keep their own for the rest."""
        columns = dict(self.columns)
        for op in set(ops_named(name)) & columns.keys():
            columns[op] = columns[op].copy()
            columns[op][:, list(views)] = columns[op][:, :1]
        return Plan(columns)

    def shrunk(self, size: int, view_size: int) -> Plan:
        """For views drawn smaller than `size`: a blur is in pixels, so it must shrink with them."""
        if "blur" not in self.columns or view_size >= size:
            return self
        radius, blur = blur_radius(size), self.columns["blur"].copy()
        widest = math.sqrt(radius * (radius + 1) / 3)  # the deviation of the kernel when it is flat
        blur["sigma"] = np.minimum(blur["sigma"], widest) * (view_size / size)
        return Plan(self.columns | {"blur": blur})

    def zooming_by_crops(self) -> Plan:
        """A zoom that stays within its crop becomes that crop. It then shows the file's detail, and not the view's."""
        if "zoom" not in self.columns:
            return self
        zooms, boxes = self.columns["zoom"].copy(), self.columns["crop"].copy()
        within = zooms["on"] & (zooms["side"] + 2 * np.maximum(abs(zooms["across"]), abs(zooms["down"])) <= 1)
        for start, length, offset in (("top", "height", "down"), ("left", "width", "across")):
            shown = np.maximum(1, np.rint(boxes[length] * zooms["side"]))
            slack = boxes[length] - shown
            margin = np.rint(slack / 2 + boxes[length] * zooms[offset]).clip(0, slack)
            boxes[start] = np.where(within, boxes[start] + margin, boxes[start])
            boxes[length] = np.where(within, shown, boxes[length])
        zooms["on"] &= ~within
        return Plan(self.columns | {"crop": boxes, "zoom": zooms})

    def rows(self, op: str) -> np.ndarray:
        """The op's records, one per view; all off if the policy lacks the op."""
        column = self.columns[op] if op in self.columns else np.zeros(self.shape, OPS[op].row)
        return np.ascontiguousarray(column).reshape(-1)

    def box_addresses(self, pixels: Pixels) -> tuple[np.ndarray, np.ndarray]:
        """For each view, where its box starts in the buffer, and the distance from row to row."""
        boxes, views = self.rows("crop"), self.shape[1]
        pitches = np.repeat(pixels.shapes[:, 1] * pixels.channels, views)
        corners = boxes["top"] * pitches + boxes["left"] * pixels.channels
        copies = self.rows("texture")["copy"]
        if copies.any() and not pixels.copy_offset:
            raise InputError("texture(source=...) needs images that are read from files. Leave out its source.")
        return np.repeat(pixels.offsets, views) + copies * pixels.copy_offset + corners, pitches

    def orientation(self) -> np.ndarray:
        """Flips and rotation as one map: [view, (reverse rows, reverse columns, then transpose)]."""
        turns = self.rows("rotate")["turns"]
        reverse_rows = self.rows("vflip")["on"] ^ (turns >= 2)
        reverse_columns = self.rows("flip")["on"] ^ ((turns == 1) | (turns == 2))
        return np.stack([reverse_rows, reverse_columns, turns % 2 == 1], axis=1)


def squashed_plan(sample: Callable[[Draw], Plan], draw: Draw) -> Plan:
    """A plan whose crops are of the image squashed to a square, as an encoder with the frame `whole` sees it.

    An ordinary crop is nearly square, so of a long image it shows a small part, at another scale.
    """
    plan = sample(replace(draw, shapes=np.full_like(draw.shapes, _SQUARE)))
    boxes = plan.columns["crop"].copy()
    for axis, (start, length) in enumerate((("top", "height"), ("left", "width"))):
        side = draw.shapes[:, axis, None]
        boxes[length] = np.maximum(1, np.rint(boxes[length] / _SQUARE * side))
        boxes[start] = np.minimum(np.rint(boxes[start] / _SQUARE * side), side - boxes[length])
    return Plan(plan.columns | {"crop": boxes})
