"""TIFF, whose pages may be bands, slices or smaller copies, and whose last band may or may not be transparency."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from augwise.data.catalog import Decoded, Note
from augwise.data.choices import ReadChoices
from augwise.data.decode.pictures import as_picture, in_srgb
from augwise.data.decode.planes import (
    MAX_PIXELS,
    from_stack,
    over_white,
    require_bounded,
    require_bytes,
    stored,
    upright,
    without,
    without_fill,
)
from augwise.data.pixels import MAX_CHANNELS

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pixel scale, tie point, transformation, geo keys, and GDAL's metadata and no-data value.
_GEO_TAGS = (33550, 33922, 34264, 34735, 42112, 42113)
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)


def decode_tiff(stream: IO[bytes], size: int, choices: ReadChoices) -> Decoded:
    with tifffile.TiffFile(stream) as tiff:
        pictures = pictures_of(tiff)
        series = _readable_level(pictures[0])
        page = series.keyframe
        axes, notes = axes_of(series, choices)
        plane, count = _planes(series, axes, stream)
        if count == 1 and len(pictures) > 1 and all(each.shape == series.shape for each in pictures):
            plane, count = _appended_planes(pictures, axes, stream)

        pixels, stack_notes = from_stack(lambda index: colours_of(plane(index), page, choices), count, choices.pages)
        if len(pictures) > 1 and not choices.pages:
            stack_notes = stack_notes or Note.FIRST_PAGE
        mask = None if choices.nodata == "none" else mask_of(tiff, page)
        stacked = count > 1 and choices.pages == "channels"
        valid = None if mask is None else mask.asarray()
        pixels, more_notes = in_colour_and_data(pixels, page, valid, series.kind == "shaped", stacked, choices)
        image = stored(pixels, size, notes=notes | stack_notes | more_notes)
        return upright(image, page.tags.valueof("Orientation", 1))


def pictures_of(tiff: tifffile.TiffFile) -> list[Any]:
    """Its series, without thumbnails and masks unless there is nothing else."""
    return [each for each in tiff.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)] or tiff.series[:1]


def in_colour_and_data(
    pixels: np.ndarray, page: Any, mask: np.ndarray | None, from_array: bool, stacked: bool, choices: ReadChoices
) -> tuple[np.ndarray, Note]:
    """Apply transparency, no-data and the colour profile. `stacked` says that the channels were pages."""
    notes = Note.NONE
    if not stacked:
        if pixels.shape[2] in (2, 4):
            notes |= Note.TRANSPARENCY
        pixels, alpha_notes = without_alpha(pixels, page, from_array, choices)
        notes |= alpha_notes
    pixels, fill_notes = without_fill(pixels, _declared_fill(page), choices)
    if page.iccprofile:
        notes |= Note.COLOUR_PROFILE
    if page.photometric == PHOTOMETRIC.RGB and pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        pixels = in_srgb(pixels, None if choices.icc else page.iccprofile)
    if choices.nodata != "none" and mask is not None:
        pixels, mask_notes = without(pixels, mask[..., None] == 0)
        notes |= mask_notes
    return pixels, notes | fill_notes


def mask_of(tiff: tifffile.TiffFile, page: Any) -> Any | None:
    """The page that is 0 where `page` has no data. GDAL writes one for each overview too."""
    levels = (level.keyframe for series in tiff.series for level in series.levels)
    shape = (page.imagelength, page.imagewidth)
    return next((other for other in levels if other.is_mask and other is not page and other.shape == shape), None)


def _appended_planes(pictures: list[Any], axes: str, stream: IO[bytes]) -> tuple[Callable[[int], np.ndarray], int]:
    """As `_planes`, for a stack that was written one slice at a time."""

    def plane(index: int) -> np.ndarray:
        own_plane, _ = _planes(pictures[index], axes, stream)
        return own_plane(0)

    return plane, len(pictures)


def _readable_level(series: Any) -> Any:
    """An overview stands in for a scene that is too large to read."""
    small = (level for level in series.levels if level.keyframe.imagelength * level.keyframe.imagewidth <= MAX_PIXELS)
    return next(small, series)


def axes_of(series: Any, choices: ReadChoices) -> tuple[str, Note]:
    """tifffile's letters for the axes, mended where an array was saved without saying which of them are bands."""
    axes = series.axes
    *above, height, width = series.shape
    if axes[-3:] in ("QYX", "IYX") and above[-1] > 1 and np.prod(above[:-1]) == 1:
        pages = above[-1]
        rest = axes[:-3]
        if width < min(pages, height, MAX_CHANNELS + 1) or (axes[-3] == "Q" and pages == height != width):
            return rest + "YXC", Note.NONE
        # Bands are nearly always deeper than 8 bits.
        if axes[-3] == "Q" and pages <= MAX_CHANNELS and series.dtype.itemsize > 1 and not choices.pages:
            return rest + "CYX", Note.PAGES_AS_BANDS
    if axes == "SYX" and series.kind == "shaped" and choices.pages:  # tifffile takes 3 or 4 planes for colours
        return "QYX", Note.NONE
    return (axes.replace("C", "Q") if "S" in axes else axes), Note.NONE


def _planes(series: Any, axes: str, stream: IO[bytes]) -> tuple[Callable[[int], np.ndarray], int]:
    """A function from an index to a plane [height, width, channel], and the number of planes."""
    page = series.keyframe
    lengths = dict(zip(axes, series.shape, strict=True))
    shape = (lengths["Y"], lengths["X"], lengths.get("C", 1) * lengths.get("S", 1))
    require_bounded(*shape, series.dtype.itemsize)
    count = series.size // int(np.prod(shape))
    if needs_libtiff(page):
        stream.seek(0)
        content = stream.read()
        return lambda index: imagecodecs.tiff_decode(content, series.pages[index].index, asrgb=True)[..., :3], count
    if axes.endswith(page.axes) and np.prod(shape) == page.size and len(series.pages) == count:
        return lambda index: series.pages[index].asarray().transpose(axis_order(page.axes)).reshape(shape), count
    require_bytes(series.nbytes)
    return series.asarray().transpose(axis_order(axes)).reshape(count, *shape).__getitem__, count


def axis_order(axes: str) -> list[int]:
    """The stack's axes first, then height, width and channels."""
    return sorted(range(len(axes)), key=lambda place: "YXCS".find(axes[place]))


def needs_libtiff(page: Any) -> bool:
    """tifffile leaves YCbCr as it is, except in JPEG, and cannot read it subsampled."""
    return (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS and page.dtype == np.uint8
    )


def colours_of(pixels: np.ndarray, page: Any, choices: ReadChoices) -> np.ndarray:
    """As gray, RGB or bands, whatever the file's colour space."""
    kind = page.photometric
    channels = pixels.shape[2]
    if pixels.dtype.kind == "c":  # radar, whose picture is the amplitude
        return np.abs(pixels)
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None and channels == 1:
        colours = page.colormap.T if page.colormap.max() < 256 else page.colormap.T >> 8
        return colours.astype(np.uint8)[pixels[..., 0].astype(np.intp)]
    if kind == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        return ~pixels
    if pixels.dtype.kind not in "iu" or channels < 3:
        return pixels

    def eight_bits(count: int) -> np.ndarray:
        return (pixels[..., :count] >> 8 * (pixels.itemsize - 1)).astype(np.uint8)

    if kind == PHOTOMETRIC.SEPARATED and channels >= 4:
        return in_srgb(eight_bits(4), None if choices.icc else page.iccprofile)
    if kind == PHOTOMETRIC.YCBCR and not needs_libtiff(page) and (pixels.itemsize > 1 or page.planarconfig == 2):
        return np.asarray(as_picture(eight_bits(3), "YCbCr").convert("RGB"))
    if kind in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
        signed = eight_bits(3) ^ np.array([0, 128, 128] if kind == PHOTOMETRIC.ICCLAB else 0, np.uint8)
        return np.asarray(as_picture(signed, "LAB").convert("RGB"))
    return pixels


def without_alpha(pixels: np.ndarray, page: Any, from_array: bool, choices: ReadChoices) -> tuple[np.ndarray, Note]:
    """Writers call any fourth band alpha, near infrared too, so the tag alone is not believed."""
    if pixels.shape[2] not in (2, 4) or choices.alpha == "band":
        return pixels, Note.NONE
    premultiplied = tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,)
    if choices.alpha == "transparency":
        return over_white(pixels, premultiplied), Note.NONE
    if pixels.dtype != np.uint8 or not (premultiplied or tuple(page.extrasamples) == (EXTRASAMPLE.UNASSALPHA,)):
        return pixels, Note.NONE
    last = pixels[..., -1]
    if ((last == 0) | (last == 255)).mean() > 0.9 and last.any():  # an outline, as no measurement is
        return over_white(pixels, premultiplied), Note.NONE
    if any(tag in page.tags for tag in _GEO_TAGS) or (from_array and not premultiplied and last.min() < last.max()):
        return pixels, Note.ALPHA_AS_BAND
    return over_white(pixels, premultiplied), Note.ALPHA_AS_TRANSPARENCY


def _declared_fill(page: Any) -> float | None:
    with suppress(ValueError):
        return float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    return None
