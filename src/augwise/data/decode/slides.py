"""The slides of pathology scanners, through OpenSlide."""

from __future__ import annotations

import re
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from augwise.data.catalog import Decoded, File, Note, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode.pictures import in_srgb
from augwise.data.decode.planes import MAX_PIXELS, over_white, require_bounded, stored
from augwise.data.decode.rasters import Window

SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".mrxs", ".qptiff")
# OpenSlide also takes any tiled TIFF for 8-bit colour, and follows the paths in an index of Hamamatsu's.
_VENDORS = ("aperio", "dicom", "hamamatsu", "leica", "mirax", "philips", "ventana")
_WAY_UP = re.compile(rb"\.\.[/\\]")


class Slide:
    """The scanned area at its full size, without the label and the overview. Any thread may read from it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        slide = _kept_open(self)
        whole = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
        bounds = [int(slide.properties.get(f"openslide.bounds-{key}", default)) for key, default in whole]
        self._left, self._top, self.width, self.height = bounds

    def decode(self, window: Window, size: int, choices: ReadChoices, level: int = 0) -> Decoded:
        rows, columns = window
        step = _kept_open(self).level_downsamples[level]
        corner = (self._left + columns.start, self._top + rows.start)
        try:
            region = _kept_open(self).read_region(corner, level, (round(len(columns) / step), round(len(rows) / step)))
        except Exception:
            _kept_open.cache_clear()  # after one error, OpenSlide refuses every other window
            raise
        pixels = np.asarray(region)
        pixels = pixels[..., :3] if pixels[..., 3].min() == 255 else over_white(pixels)
        profile = region.info.get("icc_profile")
        notes = Note.COLOUR_PROFILE if profile else Note.NONE
        return stored(in_srgb(pixels, None if choices.icc else profile), size, notes=notes)

    def level_for(self, window: Window, side: int) -> int:
        """The smallest at which the window has this side."""
        return int(_kept_open(self).get_best_level_for_downsample(min(map(len, window)) / side))

    def whole(self, size: int, choices: ReadChoices) -> Decoded:
        """From the largest level that is not too large to read."""
        shapes = [(round(self.height / step), round(self.width / step)) for step in _kept_open(self).level_downsamples]
        level = next((level for level, (height, width) in enumerate(shapes) if height * width <= MAX_PIXELS), 0)
        require_bounded(*shapes[level])
        return self.decode((range(self.height), range(self.width)), size, choices, level)


@lru_cache(maxsize=4)  # each keeps 32 MB of decoded tiles
def _kept_open(slide: Slide) -> Any:
    import openslide

    return openslide.OpenSlide(slide.path)


def mirax_index(path: Path) -> Path:
    return path.with_suffix("") / "Slidedat.ini"


def open_slide(path: Path) -> Slide | None:
    """Of a TIFF, a DICOM or a MIRAX file. None if it is not one that OpenSlide reads."""
    import openslide

    vendor = openslide.OpenSlide.detect_format(path)
    if vendor == "mirax" and _WAY_UP.search(mirax_index(path).read_bytes()):
        raise UnreadableError(f"its {mirax_index(path).name} names files outside its folder; export it again")
    try:
        return Slide(path) if vendor in _VENDORS else None
    except openslide.OpenSlideError:
        return None


def decode_slide(file: File, size: int, choices: ReadChoices) -> Decoded | None:
    """All of it as one image, or None as for `open_slide`."""
    if isinstance(file, Path):
        slide = open_slide(file)
        return slide.whole(size, choices) if slide else None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # OpenSlide reads only from the disk
        copy = Path(folder, "slide")
        with file.open("rb") as stream, copy.open("wb") as target:
            shutil.copyfileobj(stream, target)
        return decode_slide(copy, size, choices)
