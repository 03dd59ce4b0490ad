"""A map drawn over its whole image, for a page or as a file."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from augwise.data.imageset import ImageSet
from augwise.progress import Progress
from augwise.report.pictures import whole_picture
from augwise.storage.files import atomic_writer, require_writable
from augwise.storage.outputs import Outputs

# Heat runs from yellow to red.
_WARM = np.array([255, 214, 0])
_HOT = np.array([230, 20, 20])
# The image stays visible even under the hottest place.
_MOST_OPACITY = 0.55
# A smaller image is enlarged to this long side, so that the ring does not cover it.
_SMALLEST_SIDE = 224
# The ring round the hottest point, as a share of the side of a square as large as the picture.
_RING_RADIUS = 0.06
_LONGEST_NAME = 255  # of a file, in bytes


def map_picture(images: ImageSet, index: int, heat: np.ndarray, longest: int | None = None) -> Image.Image:
    """`heat` [rows, columns] leaves the image as it is up to 0, and is reddest from 1. Its top gets a ring."""
    picture = whole_picture(images.batch(np.array([index])), 0)
    side = max(picture.size)
    factor = np.clip(side, _SMALLEST_SIDE, longest or np.inf) / side
    size = (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
    picture = picture.resize(size, Image.Resampling.BICUBIC)
    if heat.max() <= 0:
        return picture

    smooth = Image.fromarray(heat.astype(np.float32)).resize(size, Image.Resampling.BICUBIC)
    level = np.asarray(smooth).clip(0, 1)[..., None]
    colours = _WARM + level * (_HOT - _WARM)
    opacity = _MOST_OPACITY * np.sqrt(level)
    picture = Image.fromarray(np.rint((1 - opacity) * np.asarray(picture) + opacity * colours).astype(np.uint8))

    row, column = np.unravel_index(heat.argmax(), heat.shape)
    centre = ((column + 0.5) * size[0] / heat.shape[1], (row + 0.5) * size[1] / heat.shape[0])
    radius = _RING_RADIUS * np.sqrt(size[0] * size[1])
    draw = ImageDraw.Draw(picture)
    draw.circle(centre, radius + 1, outline="black", width=3)
    draw.circle(centre, radius, outline="white", width=1)
    return picture


def reserve_maps(
    folder: str | os.PathLike[str], ids: Sequence[str], outputs: Outputs, suffix: str = ".png"
) -> dict[str, Path]:
    """By image, where its picture goes: under its own path in `folder`."""
    root = Path(folder).expanduser()
    require_writable(root, "--maps")
    stems = Counter(_stem(path).casefold() for path in ids)
    names = {path: path if stems[_stem(path).casefold()] > 1 else _stem(path) for path in ids}
    return {path: outputs.file(path_below(root, name + suffix), "--maps", suffix) for path, name in names.items()}


def _stem(path: str) -> str:
    return path.removesuffix(PurePosixPath(path).suffix)


def path_below(root: Path, name: str) -> Path:
    """A name from an archive or a Parquet file may hold anything."""
    parts = name.replace("\\", "/").replace(":", "_").split("/")
    return root.joinpath(*(_short_enough(part) for part in parts if part not in ("", "..")))


def _short_enough(name: str) -> str:
    """A checksum stands for the middle of a name that no file may have."""
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_NAME:
        return name
    start, end = (part.decode(errors="ignore") for part in (encoded[:200], encoded[-20:]))
    return f"{start}~{zlib.crc32(encoded):08x}~{end}"


def write_maps(
    paths: dict[str, Path], images: ImageSet, heat_of: Callable[[int], np.ndarray], progress: Progress
) -> None:
    mark = PngInfo()
    mark.add_text("Software", "augwise")
    with progress.task("Drawing", len(images)) as advance:
        for index, path in enumerate(images.ids):
            with atomic_writer(paths[path]) as file:
                map_picture(images, index, heat_of(index)).save(file, "PNG", pnginfo=mark, compress_level=1)
            advance()
