"""Read a window of a file that is too large to read whole."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from augwise.data.catalog import Decoded, File, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import HEAD_BYTES, BandFiles, explaining_damage, is_slide_file
from augwise.data.decode.medical import is_dicom
from augwise.data.decode.planes import from_stack, joined_bands, over_white, require_bounded, stored, without_fill
from augwise.data.decode.rasters import DAMAGED, REWRITE, Raster, Window, bytes_to_keep, declared_by, place_of
from augwise.data.decode.slides import open_slide
from augwise.data.decode.tiff import (
    TIFF_MAGIC,
    Picture,
    axis_order,
    colours_of,
    gdal_decodes,
    is_plain_ycbcr,
    is_scanned,
    mask_files,
    open_tiff,
    pictures_of,
)

# GDAL's drivers for the other formats that scenes come in, by a file's first bytes.
_DRIVERS = {b"\0\0\0\x0cjP  ": "JP2OpenJPEG", b"\x89PNG": "PNG", b"\xff\xd8\xff": "JPEG"}
# Whether the last band is transparency is decided once, from so many windows across and down, of this side.
_SAMPLES = 5
_SAMPLE_SIDE = 32


class Scene(Protocol):
    """A picture at its full size. Any thread may read from it."""

    height: int
    width: int

    def decode(self, window: Window, size: int, choices: ReadChoices) -> Decoded:
        """As `decode_file` would, if the window were a file."""


def open_scene(file: File, choices: ReadChoices, side: int, among: int = 1) -> Scene:
    """`side` is that of the largest window. It is read `among` so many files at once."""
    with explaining_damage():
        if isinstance(file, BandFiles):
            return _Bands([open_scene(each, choices, side, len(file.bands)) for each in file.files()])
        kind = _kind(file)
        if not isinstance(kind, str):
            return kind
        return (
            _Tiff(Path(str(file)), choices, side, among) if kind == "GTiff" else _OtherFormat(file, kind, side, among)
        )


def extent_of(file: File, choices: ReadChoices) -> tuple[int, int, bool]:
    """A scene's height and width, and whether it has overviews, from its header. UnreadableError if it is none."""
    with explaining_damage():
        if isinstance(file, BandFiles):
            return max(extent_of(each, choices) for each in file.files())
        kind = _kind(file)
        if not isinstance(kind, str):
            return kind.height, kind.width, True
        if kind != "GTiff":
            return *Raster(file, kind, 1).shape, False
        with file.open("rb") as stream, open_tiff(file, stream) as tiff:
            picture = Picture(pictures_of(tiff)[0], choices)
            return picture.height, picture.width, picture.series.is_pyramidal


def scene_place(file: File) -> dict[str, Any]:
    """As `place_of`."""
    if isinstance(file, BandFiles):
        return scene_place(max(file.files(), key=lambda each: extent_of(each, ReadChoices())))
    kind = _kind(file)
    if kind != "GTiff":
        return place_of(file, driver=kind) if isinstance(kind, str) else {}
    with file.open("rb") as stream, open_tiff(file, stream) as tiff:
        return place_of(file, pictures_of(tiff)[0].keyframe)


def _kind(file: File) -> Scene | str:
    """The slide that it is, or else the name of GDAL's driver."""
    if not isinstance(file, Path) or not file.is_file():
        raise UnreadableError("it is no file on the disk")
    with file.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
        stream.seek(0)
        if is_slide_file(file, head):
            if slide := open_slide(file):
                return slide
        elif head.startswith(TIFF_MAGIC) and not is_dicom(head):
            with open_tiff(file, stream) as tiff:
                return (is_scanned(tiff) and open_slide(file)) or "GTiff"
        elif driver := next((name for magic, name in _DRIVERS.items() if head.startswith(magic)), None):
            return driver
    raise UnreadableError("its format is not read by windows")


class _Tiff:
    def __init__(self, file: Path, choices: ReadChoices, side: int, among: int) -> None:
        with file.open("rb") as stream, open_tiff(file, stream) as tiff:
            self._picture = picture = Picture(pictures_of(tiff)[0], choices)
            self.height, self.width = picture.height, picture.width
            require_bounded(side, side, picture.channels, picture.series.dtype.itemsize)
            masks = mask_files(file, tiff)
            among *= 1 + len(masks)
            self._plane = _plane_reader(file, picture, tiff.byteorder, side, among)
            self._declared = declared_by(file, picture.page)
            self._masks = [Raster(each, "GTiff", side, among, masks=each is file) for each in masks]
            _ = picture.page.colormap, picture.page.iccprofile  # tifffile reads them only while the file is open

        def spread(length: int) -> list[range]:
            starts = np.linspace(0, max(0, length - _SAMPLE_SIDE), _SAMPLES).astype(int)
            return [range(start, min(start + _SAMPLE_SIDE, length)) for start in starts.tolist()]

        # Left to themselves, the windows would disagree on the last band.
        has_alpha = any(picture.page.extrasamples)
        windows = [(y, x) for y in spread(self.height) for x in spread(self.width)] if has_alpha else []
        sample = [self._colours(each, choices) for each in windows]
        self._last_band = lru_cache(partial(picture.last_band, np.concatenate(sample))) if sample else None

    def decode(self, window: Window, size: int, choices: ReadChoices) -> Decoded:
        picture = self._picture
        pixels = self._colours(window, choices)
        last_band, notes = self._last_band(choices) if self._last_band else picture.last_band(pixels, choices)
        if picture.count > 1 and not choices.pages:
            notes |= Note.FIRST_PAGE
        masks = [mask.read(window) for mask in self._masks]
        return picture.finished(pixels, last_band, notes, masks, self._declared, size, choices)

    def _colours(self, window: Window, choices: ReadChoices) -> np.ndarray:
        def plane(index: int) -> np.ndarray:
            return colours_of(self._plane(index, window), self._picture.page, choices)

        return from_stack(plane, self._picture.count, choices.pages or "first")[0]


def _plane_reader(
    file: Path, picture: Picture, byteorder: str, side: int, among: int
) -> Callable[[int, Window], np.ndarray]:
    """Plain bytes are mapped, and GDAL reads the rest, but for a microscope's axes and the codecs that it lacks."""
    series, page = picture.series, picture.page
    if len(page.dataoffsets) != math.prod(page.chunked):
        raise UnreadableError(DAMAGED)
    if series.dataoffset is not None and not is_plain_ycbcr(page):
        if series.dataoffset + series.nbytes > file.stat().st_size:
            raise UnreadableError(DAMAGED)
        mapped = partial(np.memmap, file, series.dtype.newbyteorder(byteorder), "r", series.dataoffset, series.shape)

        def in_place(plane: int, window: Window) -> np.ndarray:
            # Mapped anew each time, since the pages that were read would count as this process's memory.
            whole = mapped().transpose(axis_order(picture.axes))
            stack = whole.shape[: sum(axis not in "YXCS" for axis in picture.axes)]
            part = whole[np.unravel_index(plane, stack)][tuple(slice(span.start, span.stop) for span in window)]
            return np.array(part, series.dtype).reshape(*map(len, window), -1)

        return in_place
    if picture.is_one_page and page.index == 0 and gdal_decodes(page):
        raster = Raster(file, "GTiff", side, among)
        return lambda plane, window: raster.read(window)[..., : picture.channels]
    if picture.pages is None or is_plain_ycbcr(page):
        raise UnreadableError(f"its pages cannot be read by windows; {REWRITE}")
    return _Blocks(file, picture, side).read


class _Blocks:
    """The strips or tiles of a TIFF, decoded by tifffile."""

    def __init__(self, file: File, picture: Picture, side: int) -> None:
        assert picture.pages is not None
        self._file = file
        self._page = page = picture.page
        self._decode = page.decode
        self._planes = [[picture.series.pages[number] for number in plane] for plane in picture.pages.tolist()]
        bands, _, *shape, samples = page.shaped
        self._shape = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, shape[0]), shape[1])
        )
        self._numbers = np.arange(len(page.dataoffsets)).reshape(bands, -1, math.ceil(shape[1] / self._shape[1]))
        self._blank = np.broadcast_to(np.array(page.nodata).astype(page.dtype), (*self._shape, samples))
        size = bytes_to_keep(shape, self._shape, picture.channels * page.dtype.itemsize, side)
        self.kept = picture.count * size // self._blank.nbytes
        # Windows side by side need the same strips, which two threads should not both decode.
        self._turn = nullcontext() if page.is_tiled else threading.Lock()

    def read(self, plane: int, window: Window) -> np.ndarray:
        down, across = (_overlaps(span, length) for span, length in zip(window, self._shape, strict=True))
        with self._turn:
            block = _keeping_blocks(self)
            layers = [
                np.vstack([np.hstack([block(page, band[y, x])[ys, xs] for x, xs in across]) for y, ys in down])
                for page in self._planes[plane]
                for band in self._numbers
            ]
        return layers[0] if len(layers) == 1 else np.dstack(layers)

    def block(self, page: Any, number: int) -> np.ndarray:
        if page is None or not page.databytecounts[number]:
            return self._blank
        with self._file.open("rb") as stream:
            if page.dataoffsets[number] + page.databytecounts[number] > stream.seek(0, 2):
                raise UnreadableError(DAMAGED)
            stream.seek(page.dataoffsets[number])
            content = stream.read(page.databytecounts[number])
        return self._decode(content, int(number), jpegtables=page.jpegtables, jpegheader=self._page.jpegheader)[0][0]


@lru_cache(maxsize=1)  # however many scenes there are
def _keeping_blocks(blocks: _Blocks) -> Callable[[Any, int], np.ndarray]:
    return lru_cache(blocks.kept)(blocks.block)


def _overlaps(span: range, length: int) -> list[tuple[int, slice]]:
    """The number of each block of this length that the span touches, and the part of it that it covers."""
    numbers = range(span.start // length, math.ceil(span.stop / length))
    return [(n, slice(max(0, span.start - n * length), min(length, span.stop - n * length))) for n in numbers]


class _OtherFormat:
    def __init__(self, file: File, driver: str, side: int, among: int) -> None:
        self._raster = raster = Raster(file, driver, side, among)
        self.height, self.width = raster.shape
        require_bounded(side, side, raster.bands)
        if raster.has_palette:
            raise UnreadableError(f"a {driver} with a palette is not read by windows; convert it to a TIFF")
        self._nodata = declared_by(file).nodata

    def decode(self, window: Window, size: int, choices: ReadChoices) -> Decoded:
        pixels = self._raster.read(window)
        if self._raster.driver == "PNG" and pixels.shape[2] in (2, 4) and choices.alpha != "band":
            pixels = over_white(pixels)
        pixels, notes = without_fill(pixels, self._nodata, choices)
        return stored(pixels, size, notes=notes)


class _Bands:
    """One file for each band, at the finest of their resolutions."""

    def __init__(self, bands: Sequence[Scene]) -> None:
        self._bands = bands
        self.height, self.width = max((band.height, band.width) for band in bands)

    def decode(self, window: Window, size: int, choices: ReadChoices) -> Decoded:
        def read(band: Scene) -> Decoded:
            rows = np.array(window[0]) * band.height // self.height
            columns = np.array(window[1]) * band.width // self.width
            own = (range(rows[0], rows[-1] + 1), range(columns[0], columns[-1] + 1))
            image = band.decode(own, max(map(len, own)), choices)
            return replace(image, pixels=image.pixels[rows - rows[0]][:, columns - columns[0]])

        return joined_bands(list(map(read, self._bands)), size)
