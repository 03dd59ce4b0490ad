"""GDAL, through rasterio: a scene's windows and mask, and what it declares of its values and its place.

Left to itself, GDAL opens whatever a file or its neighbours name, on the disk or the network. So it is given one file
and one driver, and sees no folder. It reads sidecars only as copies in memory, and is asked for no pixels then.
"""

from __future__ import annotations

import io
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from augwise.data.catalog import File, UnreadableError
from augwise.data.pixels import MAX_CHANNELS
from augwise.progress import amount

Window = tuple[range, range]  # rows and columns

# Added to an image's name, they are the files that have a say in its pixels.
SIDECAR_SUFFIXES = (".aux.xml", ".msk")
# Pixel scale, tie points, transformation, and the geo keys with their numbers and text.
PLACE_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
# GDAL's metadata, which holds the scale and offset, and its no-data value.
VALUE_TAGS = (42112, 42113)
# Decoded strips or tiles of a file are kept up to this many bytes, for the windows beside and below.
MOST_DECODED_BYTES = 512e6
DAMAGED = "the file is damaged or cut short; copy or download it again"
REWRITE = "write it again in tiles, as gdal_translate -co TILED=YES does"
_ALONE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
# A dataset serves one thread at a time, so a tiled file is opened once for each of so many lanes down the scene.
_LANES = 4
# A call to rasterio takes as long as decoding a small tile, so a row of windows is read this many pixels ahead.
_PIXELS_AHEAD = 1 << 19
_OPENING = threading.Lock()  # Python's warning filters are shared by all threads


@dataclass(frozen=True)
class Declared:
    """What a file, or its .aux.xml, says of its values."""

    nodata: float | None = None
    scales: tuple[float, ...] = (1.0,)  # for each band
    offsets: tuple[float, ...] = (0.0,)

    @property
    def scaled(self) -> bool:
        return any(scale != 1 for scale in self.scales) or any(self.offsets)

    def measured(self, pixels: np.ndarray) -> np.ndarray:
        bands = pixels.shape[2]
        return (pixels * np.resize(self.scales, bands) + np.resize(self.offsets, bands)).astype(np.float32)


def sidecar(file: File, suffix: str, stem: bool = False) -> File | None:
    """The file whose name is this one's, or its `stem`, and the suffix."""
    start = file.name.rpartition(".")[0] if stem else file.name
    with suppress(OSError):  # the name may be too long
        return next(
            filter(lambda other: other.is_file(), map(file.with_name, (start + suffix, start + suffix.upper()))), None
        )
    return None


def declared_by(file: File, page: Any = None) -> Declared:
    """`page` is tifffile's, if the file is a TIFF."""
    tags = _tags(page, VALUE_TAGS)
    notes = sidecar(file, ".aux.xml")
    if not tags and notes is None:
        return Declared()
    with _stand_in(tags, {".tif.aux.xml": notes}, page.samplesperpixel if page else 1) as dataset:
        nodata = next((value for value in dataset.nodatavals if value is not None), None)
        return Declared(nodata, dataset.scales, dataset.offsets)


def place_of(file: File, page: Any = None, driver: str = "GTiff") -> dict[str, Any]:
    """Its `crs`, and its `transform` or its `gcps`, as rasterio takes them. Nothing, if it has no place."""
    suffix = Path(file.name).suffix.lower()
    worlds = (sidecar(file, each, stem=True) for each in (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"))
    sidecars = {".tif.aux.xml": sidecar(file, ".aux.xml"), ".tfw": next(filter(None, worlds), None)}
    tags = _tags(page, PLACE_TAGS)
    if tags or any(sidecars.values()):
        with _stand_in(tags, sidecars) as dataset:
            if place := _place(dataset):
                return place
    if driver == "JP2OpenJPEG":
        with _alone(), _opened(file, driver, "INTERNAL") as dataset:
            return _place(dataset)
    return {}


def _place(dataset: Any) -> dict[str, Any]:
    if not dataset.transform.is_identity:
        return {"crs": dataset.crs, "transform": dataset.transform}
    points, crs = dataset.gcps
    return {"crs": crs, "gcps": points} if points else {}


def _tags(page: Any, codes: Sequence[int]) -> list[tuple[Any, ...]]:
    """As tifffile writes them. Its file must be open."""
    return [page.tags[code].astuple() for code in codes if page is not None and code in page.tags]


@contextmanager
def _stand_in(tags: Sequence[Any], sidecars: dict[str, File | None], bands: int = 1) -> Iterator[Any]:
    """A TIFF of one pixel with a file's tags and sidecars. GDAL opens that even if it lacks the file's codec."""
    import rasterio

    content = io.BytesIO()
    shape = (1, 1, bands) if bands > 1 else (1, 1)
    layout = {"photometric": "minisblack", "planarconfig": "contig" if bands > 1 else None}
    tifffile.imwrite(content, np.zeros(shape), extratags=tags, metadata=None, **layout)  # type: ignore[arg-type]
    with ExitStack() as stack:
        stack.enter_context(rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE", GDAL_PAM_ENABLED="YES"))
        memory = stack.enter_context(rasterio.MemoryFile(content.getvalue(), filename="scene.tif"))
        folder = memory.name.split("/")[-2]
        for suffix, file in sidecars.items():
            if file is not None:
                with file.open("rb") as stream:
                    stack.enter_context(rasterio.MemoryFile(stream.read(), folder, f"scene{suffix}"))
        with unplaced_allowed():
            dataset = stack.enter_context(rasterio.open(memory.name, driver="GTiff"))
        yield dataset


@contextmanager
def unplaced_allowed() -> Iterator[None]:
    """rasterio warns when it opens a file that has no place on the earth."""
    with _OPENING, warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def _alone(**options: Any) -> Iterator[None]:
    import rasterio

    # A large strip that is split would be decoded from its start for each window.
    with rasterio.Env(**_ALONE, GDAL_ENABLE_TIFF_SPLIT="NO", **options):
        try:
            yield
        except rasterio.RasterioIOError:
            raise UnreadableError(DAMAGED) from None


def _opened(file: File, driver: str, places: str = "NONE") -> Any:
    """Under `_alone`. A file in an archive, or one whose name is not UTF-8, is read into memory."""
    import rasterio

    with file.open("rb") as stream, unplaced_allowed():
        on_disk = isinstance(file, Path) and str(file.resolve()).isprintable()
        dataset = rasterio.open(Path(str(file)).resolve() if on_disk else stream, driver=driver, GEOREF_SOURCES=places)
    if dataset.tags(ns="OVERVIEWS"):  # GDAL would open that with any driver, at the first read
        dataset.close()
        raise UnreadableError("it names another file as its overviews; remove OVERVIEW_FILE from its metadata")
    return dataset


def bytes_to_keep(shape: Sequence[int], block: Sequence[int], pixel_bytes: int, side: int) -> int:
    """Those of the strips or tiles under one row of windows. A file is refused if one window needs too many."""
    counts = [math.ceil(length / step) for length, step in zip(shape, block, strict=True)]
    down, across = (min(count, math.ceil(side / step) + 1) for count, step in zip(counts, block, strict=True))
    size = math.prod(block) * pixel_bytes
    if down * across * size > MOST_DECODED_BYTES:
        needed, limit = amount(down * across * size), amount(MOST_DECODED_BYTES)
        raise UnreadableError(f"one window needs {needed} of it decoded, over {limit}; {REWRITE}")
    return int(min(down * counts[1] * size, MOST_DECODED_BYTES))


def read_whole(file: File, shape: tuple[int, int], masks: bool = False) -> np.ndarray:
    """Of a TIFF, as `Raster.read`. A `shape` that is an overview's gives that overview."""
    with _alone(), _opened(file, "GTiff") as dataset:
        return _read(dataset, masks, out_shape=shape).transpose(1, 2, 0)


def _read(dataset: Any, masks: bool, **part: Any) -> np.ndarray:
    """[band, height, width], as GDAL keeps them. It takes longer to interleave bands than to decode them."""
    return dataset.read_masks(1, **part)[None] if masks else dataset.read(**part)


class Raster:
    """A file whose windows any thread may read."""

    def __init__(self, file: File, driver: str, side: int, among: int = 1, masks: bool = False) -> None:
        """`side` is that of the largest window. It is read `among` so many files at once, for its `masks` or pixels."""
        self.file = file
        self._masks = masks
        self.driver = driver
        with _alone(), _opened(file, driver) as dataset:
            self.shape: tuple[int, int] = dataset.shape
            self.bands: int = dataset.count
            self.has_palette = dataset.colorinterp[0].name == "palette"
            block = dataset.block_shapes[0]
            pixel_bytes = self.bands * np.dtype(dataset.dtypes[0]).itemsize
        kept = bytes_to_keep(self.shape, block, pixel_bytes, side)
        # GDAL's own limit is a share of all the memory, which a large scene would fill. Blocks have an overhead.
        self._cache_bytes = int(min(among * kept, MOST_DECODED_BYTES) * 1.5) + (1 << 22)
        self._lane_width = math.ceil(self.shape[1] / block[1] / _LANES) * block[1]

    def read(self, window: Window) -> np.ndarray:
        """[height, width, band]. A mask has one band, which is 0 where there is no data."""
        rows, columns = window
        number = columns.start // self._lane_width
        lane = _lane(self, number)
        with lane.turn:
            last_rows, last_columns = lane.window
            if rows != last_rows or columns.start < last_columns.start or columns.stop > last_columns.stop:
                ahead = _PIXELS_AHEAD // len(rows) // len(columns) if columns.start == last_columns.stop else 1
                end = min(columns.start + len(columns) * ahead, (number + 1) * self._lane_width, self.shape[1])
                wider = range(columns.start, max(columns.stop, end))
                try:
                    self._fetch(lane, rows, wider)
                except UnreadableError:  # the damage may lie ahead
                    self._fetch(lane, rows, columns)
            start = columns.start - lane.window[1].start
            return lane.pixels[..., start : start + len(columns)].transpose(1, 2, 0)

    def _fetch(self, lane: _Lane, rows: range, columns: range) -> None:
        edges = ((rows.start, rows.stop), (columns.start, columns.stop))
        with _alone(GDAL_CACHEMAX=self._cache_bytes):
            lane.dataset = lane.dataset or _opened(self.file, self.driver)
            lane.pixels = _read(lane.dataset, self._masks, window=edges)
        lane.window = (rows, columns)


class _Lane:
    """An open dataset, and the window that was last read from it."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.dataset: Any = None
        self.window: Window = (range(0), range(-1))
        self.pixels = np.zeros(0)


@lru_cache(maxsize=MAX_CHANNELS * _LANES)  # however many scenes there are
def _lane(raster: Raster, number: int) -> _Lane:
    return _Lane()
