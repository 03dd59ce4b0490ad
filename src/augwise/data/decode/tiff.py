"""TIFF, whose pages may be bands, slices or smaller copies, and whose last band may or may not be transparency."""

from __future__ import annotations

import io
import logging
import math
from collections.abc import Callable
from functools import cache
from typing import IO, Any, Literal

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from augwise.data.catalog import Decoded, File, Note
from augwise.data.choices import ReadChoices
from augwise.data.decode.pictures import as_picture, in_srgb
from augwise.data.decode.planes import (
    MAX_PIXELS,
    Page,
    Pages,
    from_stack,
    is_fill,
    over_white,
    require_bounded,
    require_bytes,
    stored,
    upright,
    without,
)
from augwise.data.decode.rasters import PLACE_TAGS, VALUE_TAGS, Declared, declared_by, read_whole, sidecar
from augwise.data.pixels import MAX_CHANNELS

# An outline is 0 where nothing was measured.
LastBand = Literal["band", "transparency", "outline"]

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
# What an alpha band holds where there is data: GDAL writes 255 into floats, and else the type's largest value.
_OPAQUE = (255, 32767, 65535)

# It would print a warning for each file of a set whose other files it is kept from.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class _Alone(io.BufferedReader):
    """To tifffile this is not on the disk, so it opens none of the files that OME or Micro-Manager name in it."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


def open_tiff(file: File, stream: IO[bytes]) -> tifffile.TiffFile:
    return tifffile.TiffFile(_Alone(stream), name=file.name)  # type: ignore[arg-type]


def is_scanned(tiff: tifffile.TiffFile) -> bool:
    """It is a slide in colour, with a scanner's own layout."""
    page = tiff.pages.first
    from_scanner = page.is_svs or page.is_ndpi or page.is_scn or page.is_bif or page.is_philips
    return bool(from_scanner and page.dtype == np.uint8 and page.samplesperpixel >= 3)


def pictures_of(tiff: tifffile.TiffFile) -> list[Any]:
    """Its series, without thumbnails and masks unless there is nothing else."""
    if tiff.is_scn:  # the overview of the glass comes first
        return [max(tiff.series, key=lambda each: each.size)]
    return [each for each in tiff.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)] or tiff.series[:1]


class Picture:
    """A series of a TIFF, as a stack of planes [height, width, channel]."""

    def __init__(self, series: Any, choices: ReadChoices) -> None:
        self.series = series
        self.page = page = series.keyframe
        self.axes, self.notes = _axes_of(series, choices)
        lengths = dict(zip(self.axes, series.shape, strict=True))
        # [plane, page]: the numbers of the pages that hold each plane's channels, unless pages cut across planes.
        self.pages: np.ndarray | None = None
        stacked = self.axes.removesuffix(page.axes)
        shape = series.shape[: len(stacked)]
        if self.axes.endswith(page.axes) and page.imagedepth == 1 and len(series.pages) == math.prod(shape):
            numbers = np.arange(len(series.pages)).reshape(shape)
            if stacked and series.kind in ("ome", "mmstack"):  # the other planes of a set are in its other files
                own = np.reshape([each is not None for each in series.pages], shape)
                numbers = numbers[np.ix_(*map(np.unique, own.nonzero()))]
                lengths |= dict(zip(stacked, numbers.shape, strict=True))
            per_plane = math.prod(lengths[axis] for axis in stacked if axis in "CS")
            self.pages = numbers.transpose(axis_order(stacked)).reshape(-1, per_plane)
        self.height, self.width = lengths["Y"], lengths["X"]
        self.channels = lengths.get("C", 1) * lengths.get("S", 1)
        self.count = math.prod(length for axis, length in lengths.items() if axis not in "YXCS")

    @property
    def is_one_page(self) -> bool:
        return self.pages is not None and self.pages.size == 1

    def planes(self, stream: IO[bytes]) -> Callable[[int], np.ndarray]:
        """A function from an index to a whole plane."""
        series, page, pages = self.series, self.page, self.pages
        require_bounded(self.height, self.width, self.channels, series.dtype.itemsize)
        if is_plain_ycbcr(page):
            stream.seek(0)
            content = stream.read()
            return lambda index: imagecodecs.tiff_decode(content, series.pages[index].index, asrgb=True)[..., :3]
        if pages is None:
            require_bytes(series.nbytes)
            planes = series.asarray().transpose(axis_order(self.axes))
            return planes.reshape(self.count, self.height, self.width, -1).__getitem__

        def channels(number: int) -> np.ndarray:
            pixels = np.zeros(page.shape, page.dtype) if (own := series.pages[number]) is None else own.asarray()
            return pixels.reshape(page.shape).transpose(axis_order(page.axes)).reshape(self.height, self.width, -1)

        return lambda index: np.concatenate(list(map(channels, pages[index].tolist())), axis=2)

    def last_band(self, pixels: np.ndarray, choices: ReadChoices) -> tuple[LastBand, Note]:
        """Writers call any fourth band alpha, near infrared too, so the tag alone is not believed."""
        marks = tuple(self.page.extrasamples)
        in_colour = pixels.shape[2] in (2, 4)
        if choices.alpha == "band" or (self.count > 1 and choices.pages == "channels"):
            return "band", Note.NONE
        if choices.alpha == "transparency" and in_colour:
            return "transparency", Note.NONE
        if not marks or marks[-1] == EXTRASAMPLE.UNSPECIFIED:
            return "band", Note.NONE
        last = pixels[..., -1]
        top = last.max()
        is_outline = top in _OPAQUE and ((last == 0) | (last == top)).mean() > 0.9  # as no measurement is
        if not (in_colour and pixels.dtype == np.uint8 and len(marks) == 1):
            is_own = pixels.shape[2] == self.page.samplesperpixel  # and not what CMYK became
            return ("outline", Note.OUTLINE) if is_own and (is_outline or choices.alpha) else ("band", Note.NONE)
        if is_outline:
            return "transparency", Note.NONE
        is_array = self.series.kind == "shaped" and marks != (EXTRASAMPLE.ASSOCALPHA,) and last.min() < top
        if is_array or any(tag in self.page.tags for tag in (*PLACE_TAGS, *VALUE_TAGS)):
            return "band", Note.ALPHA_AS_BAND
        return "transparency", Note.ALPHA_AS_TRANSPARENCY

    def finished(
        self,
        pixels: np.ndarray,
        last_band: LastBand,
        notes: Note,
        masks: list[np.ndarray],
        declared: Declared,
        size: int,
        choices: ReadChoices,
    ) -> Decoded:
        """Apply transparency, no-data, the colour profile and the scale. Each mask is 0 where there is no data."""
        page = self.page
        notes |= self.notes
        if pixels.shape[2] in (2, 4) and not (self.count > 1 and choices.pages == "channels"):
            notes |= Note.TRANSPARENCY
        if last_band == "transparency":
            pixels = over_white(pixels, premultiplied=tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,))
        elif last_band == "outline":
            pixels, masks = pixels[..., :-1], [*masks, pixels[..., -1:]]
        if page.iccprofile:
            notes |= Note.COLOUR_PROFILE
        missing = is_fill(pixels, declared.nodata, choices)
        for mask in masks if choices.nodata != "none" else ():
            missing = missing | (mask == 0)
        if page.photometric == PHOTOMETRIC.RGB and pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            pixels = in_srgb(pixels, None if choices.icc else page.iccprofile)
        fill = math.nan if declared.nodata is None else declared.nodata
        if declared.scaled and choices.scale != "ignore" and page.photometric != PHOTOMETRIC.PALETTE:
            pixels = declared.measured(pixels)
            fill = fill * declared.scales[0] + declared.offsets[0]
            notes |= Note.SCALED
        pixels, fill_notes = without(pixels, missing)
        return stored(pixels, size, notes=notes | fill_notes, fill=fill)


def tiff_pages(file: File, stream: IO[bytes], tiff: tifffile.TiffFile, choices: ReadChoices) -> Pages:
    pictures = pictures_of(tiff)
    # An overview stands in for a scene that is too large to read.
    small = (each for each in pictures[0].levels if each.keyframe.imagelength * each.keyframe.imagewidth <= MAX_PIXELS)
    picture = Picture(next(small, pictures[0]), choices)
    shape = (picture.height, picture.width)
    by_gdal = picture.is_one_page and pictures[0].keyframe.index == 0 and _needs_gdal(picture.page)
    alike = len(pictures) > 1 and all(each.shape == picture.series.shape for each in pictures)
    slice_by_slice = not by_gdal and picture.count == 1 and alike  # a stack that was written so
    if slice_by_slice:
        picture.count = len(pictures)

    @cache
    def planes() -> Callable[[int], np.ndarray]:
        own = picture.planes(stream)
        if slice_by_slice:
            return lambda index: Picture(pictures[index], choices).planes(stream)(0)
        return [read_whole(file, shape)].__getitem__ if by_gdal else own

    @cache
    def described() -> tuple[list[np.ndarray], Declared]:
        masks = [read_whole(each, shape, masks=each is file) for each in mask_files(file, tiff)]
        return masks, declared_by(file, pictures[0].keyframe)

    def decode(page: Page, size: int) -> Decoded:
        pixels, notes = from_stack(lambda n: colours_of(planes()(n), picture.page, choices), picture.count, page)
        if len(pictures) > 1 and page is None:
            notes = notes or Note.FIRST_PAGE
        last_band, band_notes = picture.last_band(pixels, choices)
        image = picture.finished(pixels, last_band, notes | band_notes, *described(), size, choices)
        return upright(image, picture.page.tags.valueof("Orientation"))

    return Pages(picture.count, shape, decode)


def mask_files(file: File, tiff: tifffile.TiffFile) -> list[File]:
    """The file itself if it has a mask among its pages, and the .msk beside it."""
    has_own = any(level.keyframe.is_mask for series in tiff.series for level in series.levels)
    return list(filter(None, [file if has_own and not tiff.pages.first.is_mask else None, sidecar(file, ".msk")]))


def _needs_gdal(page: Any) -> bool:
    """tifffile loses the gaps of LERC and of sparse files, and cannot decode JPEG that is interleaved by band."""
    is_sparse = 0 in page.databytecounts and gdal_decodes(page)
    return page.compression == COMPRESSION.LERC or is_sparse or _is_jpeg_by_band(page)


def _is_jpeg_by_band(page: Any) -> bool:
    by_band = page.planarconfig == PLANARCONFIG.SEPARATE and page.photometric != PHOTOMETRIC.YCBCR
    return page.compression == COMPRESSION.JPEG and by_band


def gdal_decodes(page: Any) -> bool:
    """To the pixels that tifffile gives a small file. Its JPEG library smooths colours differently."""
    lossless = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LERC")
    has_codec = getattr(page.compression, "name", "") in lossless or _is_jpeg_by_band(page)
    as_it_is = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
    is_whole_bytes = page.dtype.kind in "iuf" and page.bitspersample == 8 * page.dtype.itemsize
    return has_codec and is_whole_bytes and (as_it_is or is_plain_ycbcr(page))


def is_plain_ycbcr(page: Any) -> bool:
    """tifffile leaves YCbCr as it is, except in JPEG, and cannot read it subsampled."""
    return (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS and page.dtype == np.uint8
    )


def _axes_of(series: Any, choices: ReadChoices) -> tuple[str, Note]:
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


def axis_order(axes: str) -> list[int]:
    """The stack's axes first, then height, width and channels."""
    return sorted(range(len(axes)), key=lambda place: "YXCS".find(axes[place]))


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
    if kind == PHOTOMETRIC.YCBCR and not is_plain_ycbcr(page) and (pixels.itemsize > 1 or page.planarconfig == 2):
        return np.asarray(as_picture(eight_bits(3), "YCbCr").convert("RGB"))
    if kind in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB):
        signed = eight_bits(3) ^ np.array([0, 128, 128] if kind == PHOTOMETRIC.ICCLAB else 0, np.uint8)
        return np.asarray(as_picture(signed, "LAB").convert("RGB"))
    return pixels
