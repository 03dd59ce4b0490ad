"""Read a window of a TIFF that is too large to read whole. Only the strips or tiles that it touches are decoded."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from augwise.data.catalog import Decoded, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import explaining_damage
from augwise.data.decode.planes import from_stack, require_bounded, stored
from augwise.data.decode.tiff import (
    axes_of,
    axis_order,
    colours_of,
    in_colour_and_data,
    mask_of,
    needs_libtiff,
    pictures_of,
    without_alpha,
)
from augwise.progress import amount

# Decoded strips or tiles of the file are kept up to this many bytes, for the windows beside and below.
MOST_DECODED_BYTES = 512e6
# Whether the last band is transparency is decided once, from so many windows across and down, of this side.
_SAMPLES = 5
_SAMPLE_SIDE = 32
_REWRITE = "write it again in tiles, as gdal_translate -co TILED=YES does"


class Scene:
    """The first picture of a TIFF, at its full size. Any thread may read from it, and it keeps no file open."""

    def __init__(self, path: Path, choices: ReadChoices, side: int) -> None:
        """`side` is that of the largest window."""
        with explaining_damage(), tifffile.TiffFile(path) as tiff:
            series = pictures_of(tiff)[0]
            self._page = series.keyframe
            self._from_array = series.kind == "shaped"
            axes, self._notes = axes_of(series, choices)
            lengths = dict(zip(axes, series.shape, strict=True))
            self.height = lengths["Y"]
            self.width = lengths["X"]
            channels = lengths.get("C", 1) * lengths.get("S", 1)
            require_bounded(side, side, channels, series.dtype.itemsize)
            self._count = series.size // (self.height * self.width * channels)
            if needs_libtiff(self._page):
                raise UnreadableError(f"YCbCr without JPEG cannot be read by windows; {_REWRITE}")
            self._planes: _Uncompressed | _Segments
            if series.dataoffset is not None:
                dtype = series.dtype.newbyteorder(tiff.byteorder)
                self._planes = _Uncompressed(path, series.dataoffset, dtype, series.shape, axes)
            elif axes.endswith(self._page.axes):
                stacked = axes.removesuffix(self._page.axes)
                numbers = np.arange(len(series.pages)).reshape(series.shape[: len(stacked)])
                numbers = numbers.transpose(axis_order(stacked)).reshape(self._count, -1)
                self._planes = _Segments(path, [[series.pages[n] for n in plane] for plane in numbers.tolist()], side)
            else:
                raise UnreadableError(f"each row of its pixels is a page; {_REWRITE}")
            mask = mask_of(tiff, self._page)
            self._mask = None if mask is None else _Segments(path, [[mask]], side)
        self._alpha, self._alpha_notes = self._last_band(choices) if channels in (2, 4) else (None, Note.NONE)

    def decode(self, rows: range, columns: range, size: int, choices: ReadChoices) -> Decoded:
        """As `decode_file` would, if the window were a file."""
        notes = self._notes
        if choices.alpha is None and self._alpha is not None:
            choices = choices.model_copy(update={"alpha": self._alpha})
            notes |= self._alpha_notes
        if self._count > 1 and not choices.pages:
            notes |= Note.FIRST_PAGE
        with explaining_damage():
            pixels = self._colours(rows, columns, choices)
            mask = None if self._mask is None else self._mask.window(0, rows, columns)[..., 0]
            stacked = self._count > 1 and choices.pages == "channels"
            pixels, more_notes = in_colour_and_data(pixels, self._page, mask, self._from_array, stacked, choices)
            return stored(pixels, size, notes=notes | more_notes)

    def _colours(self, rows: range, columns: range, choices: ReadChoices) -> np.ndarray:
        def plane(index: int) -> np.ndarray:
            return colours_of(self._planes.window(index, rows, columns), self._page, choices)

        return from_stack(plane, self._count, choices.pages or "first")[0]

    def _last_band(self, choices: ReadChoices) -> tuple[str | None, Note]:
        """What it is, as `--read alpha` would say. Left to themselves, the windows would disagree."""

        def spread(length: int) -> list[range]:
            starts = np.linspace(0, max(0, length - _SAMPLE_SIDE), _SAMPLES).astype(int)
            return [range(start, min(start + _SAMPLE_SIDE, length)) for start in starts.tolist()]

        with explaining_damage():
            windows = [self._colours(y, x, choices) for y in spread(self.height) for x in spread(self.width)]
        sample = np.concatenate(windows)
        rest, notes = without_alpha(sample, self._page, self._from_array, choices)
        return "band" if rest.shape == sample.shape else "transparency", notes


@dataclass(frozen=True)
class _Uncompressed:
    """Pixels that lie in the file as they would in memory."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    axes: str

    def __post_init__(self) -> None:
        if self.offset + math.prod(self.shape) * self.dtype.itemsize > self.path.stat().st_size:
            raise UnreadableError("the file is cut short; copy or download it again")

    def window(self, plane: int, rows: range, columns: range) -> np.ndarray:
        # Mapped anew each time, since the pages that were read would count as this process's memory.
        whole = np.memmap(self.path, self.dtype, "r", self.offset, self.shape).transpose(axis_order(self.axes))
        stack = whole.shape[: sum(axis not in "YXCS" for axis in self.axes)]
        part = whole[np.unravel_index(plane, stack)][rows.start : rows.stop, columns.start : columns.stop]
        return np.array(part, self.dtype.newbyteorder("=")).reshape(len(rows), len(columns), -1)


class _Segments:
    """Pixels in strips or tiles, each of which is compressed by itself."""

    def __init__(self, path: Path, planes: list[list[Any]], side: int) -> None:
        """Each plane has a page for each of its channels, or one for all."""
        page = planes[0][0].keyframe
        self._path = path
        self._planes = planes
        self._page = page
        self._decode = page.decode
        self._bands, _, height, width, self._samples = page.shaped
        self._height = page.tilelength if page.is_tiled else min(page.rowsperstrip, height)
        self._width = page.tilewidth if page.is_tiled else width
        self._down = math.ceil(height / self._height)
        self._across = math.ceil(width / self._width)
        if len(page.dataoffsets) != self._bands * self._down * self._across:
            raise UnreadableError("its list of strips or tiles is damaged; copy or download it again")

        layers = self._bands * len(planes[0])
        size = self._height * self._width * self._samples * page.dtype.itemsize
        touched_down = min(self._down, math.ceil(side / self._height) + 1)
        touched_across = min(self._across, math.ceil(side / self._width) + 1)
        if (needed := layers * touched_down * touched_across * size) > MOST_DECODED_BYTES:
            limit = amount(MOST_DECODED_BYTES)
            raise UnreadableError(f"one window needs {amount(needed)} of it decoded, over {limit}; {_REWRITE}")
        # Those of a whole row of windows.
        self.kept = min(layers * len(planes) * touched_down * self._across, int(MOST_DECODED_BYTES // size))
        # Windows side by side need the same strips, which two threads should not both decode.
        self._turn = nullcontext() if page.is_tiled else threading.Lock()

    def window(self, plane: int, rows: range, columns: range) -> np.ndarray:
        layers = [(page, band) for page in range(len(self._planes[plane])) for band in range(self._bands)]
        pixels = np.empty((len(rows), len(columns), len(layers), self._samples), self._page.dtype)
        with self._turn:
            segment_of = _keeping_segments(self)
            for down, from_rows, to_rows in _overlaps(rows, self._height):
                for across, from_columns, to_columns in _overlaps(columns, self._width):
                    for layer, (page, band) in enumerate(layers):
                        segment = segment_of(plane, page, (band * self._down + down) * self._across + across)
                        part = self._page.nodata if segment is None else segment[from_rows, from_columns]
                        pixels[to_rows, to_columns, layer] = part
        return pixels.reshape(len(rows), len(columns), -1)

    def segment(self, plane: int, page: int, index: int) -> np.ndarray | None:
        """[height, width, sample], or None where a sparse file has nothing."""
        frame = self._planes[plane][page]
        if not frame.databytecounts[index]:
            return None
        with self._path.open("rb") as file:
            file.seek(frame.dataoffsets[index])
            content = file.read(min(frame.databytecounts[index], int(2 * MOST_DECODED_BYTES)))
        if len(content) < frame.databytecounts[index]:
            raise UnreadableError("the file is cut short; copy or download it again")
        return self._decode(content, index, jpegtables=frame.jpegtables, jpegheader=self._page.jpegheader)[0][0]


@lru_cache(maxsize=2)  # a scene and its mask, however many scenes there are
def _keeping_segments(segments: _Segments) -> Callable[[int, int, int], np.ndarray | None]:
    return lru_cache(segments.kept)(segments.segment)


def _overlaps(span: range, length: int) -> list[tuple[int, slice, slice]]:
    """For each segment of this length that the span touches: its number, and the overlap in it and in the span."""
    overlaps = []
    for number in range(span.start // length, math.ceil(span.stop / length)):
        first = number * length
        start = max(span.start, first)
        stop = min(span.stop, first + length)
        overlaps.append((number, slice(start - first, stop - first), slice(start - span.start, stop - span.start)))
    return overlaps
