"""`--ignore`: from the boxes and masks that the user gives to the region of a catalogue's images."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from augwise.data.catalog import Catalog, UnreadableError
from augwise.data.reading import Reading
from augwise.data.region import Region
from augwise.errors import InputError
from augwise.progress import Progress
from augwise.sources import sampled_shapes
from augwise.sources.masks import read_mask

_Piece = str | os.PathLike[str] | Sequence[float]
IgnoreOption = _Piece | Sequence[_Piece] | None
_NUMBERS = re.compile(r"[-\d.\s]+(,[-\d.\s]+)+")
_HOW = "Write LEFT,TOP,RIGHT,BOTTOM in pixels, as in 0,0,200,40, or in shares of the image, as in 0,0,0.1,1"
# A model could not judge an image by less of it.
_LEAST_KEPT = 0.01


def with_ignored(catalog: Catalog, ignore: IgnoreOption, progress: Progress, saved: Reading | None = None) -> Catalog:
    """`saved` is the reading of a classifier, a detector or a segmenter that is to be applied, and cannot change."""
    if not (pieces := as_typed(ignore)):
        return catalog
    shapes = Counter(sampled_shapes(catalog))
    if not shapes:  # whoever loads the images says why none can be read
        return catalog
    shape = shapes.most_common(1)[0][0]
    ignored = np.logical_or.reduce([_ignored_by(piece, shape) for piece in pieces])
    if ignored.mean() > 1 - _LEAST_KEPT:
        raise InputError("--ignore leaves nothing of the images. A box, or what is white in a mask, is ignored.")
    region = Region.of(ignored)
    if saved is not None:
        if saved.ignore is None or not np.array_equal(saved.ignore.mask(shape), ignored):
            raise InputError(
                f"--ignore conflicts with the saved model, which ignores {saved.ignore or 'nothing'}. "
                "Leave the flag out, or fit a new model with it."
            )
        return catalog
    progress.say(f"Ignoring {region}.")
    return replace(catalog, ignore=region)


def as_typed(ignore: Any) -> list[str]:
    """Each box or mask of an `IgnoreOption`, as on the command line."""
    if ignore is None:
        return []
    is_one = isinstance(ignore, str | os.PathLike) or any(isinstance(each, Real) for each in ignore)
    pieces = [ignore] if is_one else ignore
    return [os.fspath(each) if isinstance(each, str | os.PathLike) else ",".join(map(str, each)) for each in pieces]


def _ignored_by(piece: str, shape: tuple[int, int]) -> np.ndarray:
    return _box(piece, shape) if _NUMBERS.fullmatch(piece) else _mask(Path(piece).expanduser(), shape)


def _box(text: str, shape: tuple[int, int]) -> np.ndarray:
    height, width = shape
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise InputError(f"Cannot understand --ignore {text}. {_HOW}.") from None
    if not (0 <= left < right and 0 <= top < bottom):
        raise InputError(f"--ignore {text} is no box. {_HOW}.")
    if max(right, bottom) <= 1:
        left, top, right, bottom = left * width, top * height, right * width, bottom * height
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    box = ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
    if not box.any():
        raise InputError(f"--ignore {text} holds no pixel of the images, which have {width} x {height}. {_HOW}.")
    return box


def _mask(path: Path, shape: tuple[int, int]) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"--ignore {path} is neither a mask's file nor a box. {_HOW}.")
    try:
        mask = read_mask(path, on_black=True)
    except UnreadableError as error:
        raise InputError(f"--ignore {path} cannot be read: {error}. Save the mask as a PNG.") from None
    if mask.shape != shape:
        raise InputError(
            f"--ignore {path} has {mask.shape[1]} x {mask.shape[0]} pixels, and the images {shape[1]} x {shape[0]}. "
            "Draw the mask over one of the images."
        )
    if not mask.any():
        raise InputError(f"--ignore {path} marks nothing. Paint what is to be ignored white, and the rest black.")
    return mask
