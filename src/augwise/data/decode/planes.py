"""What every format's pixels go through: limits, no-data, transparency, stacks, orientation and the stored size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np
from PIL import Image

from augwise.data.catalog import Decoded, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.pixels import MAX_CHANNELS

# An image is decoded whole, so these two bound the memory that one file can take.
MAX_PIXELS = 150_000_000
_MAX_BYTES = 4_000_000_000
AS_A_SCENE = "to read it in tiles, give it as a TIFF outside any archive, with --read tile=256"
# A strip more elongated than this is shrunk below the wanted short side, to bound its memory.
MAX_ELONGATION = 8
# What stands for no data in files that do not say, and is never a measurement.
USUAL_FILL = -9999
LEAST_MEASURED = -1e30
# A stack's first plane is blank if it has less than this share of the contrast of the best of a few others.
_BLANK_CONTRAST = 0.2
_PLANES_COMPARED = 7

# A page's number, or how `--read pages` makes one image of them all.
Page = int | str | None


@dataclass(frozen=True)
class Pages:
    """An open file: a volume's slices, a video's frames, or one picture. Only its header has been read."""

    count: int
    shape: tuple[int, int]
    decode: Callable[[Page, int], Decoded]  # to a short side of at most that size
    times: np.ndarray | None = None  # [page]: seconds since the first, if it is a film


def require_bounded(height: int, width: int, channels: int = 1, value_bytes: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableError(f"{width} x {height} is over {MAX_PIXELS:,} pixels; {AS_A_SCENE}")
    if channels > MAX_CHANNELS:
        raise UnreadableError(f"{channels} channels; at most {MAX_CHANNELS} are read")
    require_bytes(height * width * channels * value_bytes)


def require_bytes(count: int) -> None:
    if count > _MAX_BYTES:
        raise UnreadableError(f"{count / 1e9:.1f} GB of pixels, over {_MAX_BYTES / 1e9:g}; {AS_A_SCENE}")


def stored(
    pixels: np.ndarray,
    size: int,
    native_shape: tuple[int, int] | None = None,
    notes: Note = Note.NONE,
    fill: float = np.nan,
) -> Decoded:
    """Bring any numeric [height, width, channel] array to a stored type and resolution."""
    require_bounded(1, 1, pixels.shape[2])
    if pixels.dtype == np.bool_:
        pixels = (pixels != 0) * np.uint8(255)
    elif pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        pixels = pixels.astype(np.uint16, copy=False)  # native byte order
    elif pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float32, copy=False)
    shape = (pixels.shape[0], pixels.shape[1])
    peak = 0.0 if pixels.dtype == np.uint8 else float(np.fmax.reduce(pixels, axis=None, initial=0))
    return Decoded(resized(pixels, stored_shape(shape, size)), native_shape or shape, notes, peak, fill)


def stored_shape(shape: tuple[int, int], size: int) -> tuple[int, int]:
    factor = min(1.0, size / min(shape), MAX_ELONGATION * size / max(shape))
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resized(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if pixels.shape[:2] == shape:
        return pixels

    def resize(array: np.ndarray) -> np.ndarray:
        if array.ndim == 3 and not array.flags.c_contiguous:  # Pillow interleaves bands faster than NumPy
            picture = Image.merge("RGB", [Image.fromarray(band) for band in array.transpose(2, 0, 1)])
        else:
            picture = Image.fromarray(array)
        return np.asarray(picture.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))

    def resize_plane(plane: np.ndarray) -> np.ndarray:
        if pixels.dtype != np.float32 or (valid := np.isfinite(plane)).all():
            return resize(plane)
        # The mean of what was measured, so that a gap does not spread.
        weight = resize(valid.astype(np.float32))
        return resize(np.where(valid, plane, 0)) / np.where(weight < 0.5, np.nan, weight)

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize(pixels)
    planes = [resize_plane(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0)]
    return np.dstack(planes if pixels.dtype == np.float32 else [np.rint(each).astype(pixels.dtype) for each in planes])


def interleaved(pixels: np.ndarray) -> np.ndarray:
    """In C's order. Band by band is several times faster than NumPy's own copy, whose inner loop is one pixel."""
    if pixels.flags.c_contiguous:
        return pixels
    return np.stack(list(pixels.transpose(2, 0, 1)), axis=2, out=np.empty(pixels.shape, pixels.dtype))


def with_channel_axis(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 3 else pixels[..., None]


def without_fill(pixels: np.ndarray, declared: float | None, choices: ReadChoices) -> tuple[np.ndarray, Note]:
    return without(pixels, is_fill(pixels, declared, choices))


def is_fill(pixels: np.ndarray, declared: float | None, choices: ReadChoices) -> np.ndarray:
    """Which values stand for no data, in a shape that broadcasts to that of the pixels."""
    fill = declared if choices.nodata is None else choices.nodata
    if fill == "none" and pixels.dtype.kind == "f":
        return np.isinf(pixels)
    if fill == "none" or pixels.dtype == np.bool_ or (fill is None and pixels.dtype.kind == "u"):
        return np.zeros((1, 1, 1), bool)
    missing = pixels == (USUAL_FILL if fill is None else fill)
    if pixels.dtype.kind == "f":  # the lowest and the highest float are written with any number of digits
        missing |= ~(np.abs(pixels) < -LEAST_MEASURED)
    if pixels.dtype == np.uint8:
        missing = missing.all(axis=2, keepdims=True)  # in one band alone it is a saturated colour
    return missing


def without(pixels: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, Note]:
    """No-data becomes NaN, which stays out of the range and is shown as black. In 8 bits it is black at once."""
    if not missing.any():
        return pixels, Note.NONE
    blank = pixels.dtype.type(0) if pixels.dtype in (np.uint8, np.bool_) else np.float32("nan")
    return np.where(missing, blank, pixels), Note.NO_DATA


def over_white(pixels: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """The last channel is the opacity."""
    colours = pixels[..., :-1]
    opacity = pixels[..., -1:]
    if pixels.dtype.kind != "u":
        return colours
    white = np.iinfo(pixels.dtype).max
    if premultiplied:
        return np.minimum(colours, opacity) + (white - opacity)
    darkness = (white - colours).astype(np.uint16 if white == 255 else np.uint64) * opacity
    return (white - (darkness + white // 2) // white).astype(pixels.dtype)


def from_stack(plane: Callable[[int], np.ndarray], count: int, pages: Page) -> tuple[np.ndarray, Note]:
    """One image from the `count` planes [height, width, channel] of a z-stack, a film or a file of pages."""
    if isinstance(pages, int):
        return plane(pages), Note.NONE
    if count == 1 or pages == "first":
        return plane(0), Note.NONE
    if pages == "middle":
        return plane(count // 2), Note.NONE
    if pages == "max":
        return reduce(np.fmax, map(plane, range(count))), Note.NONE
    first = plane(0)
    if pages == "channels":
        require_bounded(first.shape[0], first.shape[1], count * first.shape[2], first.itemsize)
        return np.concatenate([first, *map(plane, range(1, count))], axis=2), Note.NONE
    others = np.unique(np.linspace(1, count - 1, _PLANES_COMPARED).round().astype(int)).tolist()
    best = max(map(plane, others), key=_contrast)
    if _contrast(first) < _BLANK_CONTRAST * _contrast(best):
        return best, Note.BEST_PAGE
    return first, Note.FIRST_PAGE


def _contrast(plane: np.ndarray) -> float:
    step = 1 + min(plane.shape[:2]) // 256
    return float(np.nanstd(plane[::step, ::step], axis=(0, 1), dtype=np.float64).max())


def joined_bands(bands: Sequence[Decoded], size: int) -> Decoded:
    """One image from a file for each band. Coarser bands are enlarged to the finest."""
    shape = max(band.pixels.shape[:2] for band in bands)
    pixels = np.concatenate([resized(band.pixels, shape) for band in bands], axis=2)
    image = stored(pixels, size, max(band.native_shape for band in bands), reduce(or_, (band.notes for band in bands)))
    return replace(image, peak=max(band.peak for band in bands), fill=bands[0].fill)


def upright(image: Decoded, orientation: object) -> Decoded:
    """Undo an EXIF orientation, 1 to 8."""
    pixels = image.pixels
    shape = image.native_shape
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
        shape = (shape[1], shape[0])
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return image if pixels is image.pixels else replace(image, pixels=pixels, native_shape=shape)
