"""The answers for a scene's tiles as a raster, with one pixel for each tile."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import ImageColor

from augwise.data.parts import Grid, Parts, grids_of
from augwise.sources.scenes import MAP_SUFFIX
from augwise.storage.files import atomic_writer
from augwise.storage.outputs import Outputs

Tag = tuple[int, str, int, object, bool]  # as tifffile takes it: the code, type, count, value, and "once"

_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_GEO_KEYS = 34735
_GEO_NUMBERS = 34736
_GEO_TEXT = 34737
_GDAL_METADATA = 42112
_GDAL_NODATA = 42113
# The geo key, with its value, which says that coordinates are those of a pixel's centre and not of its corner.
_PIXEL_IS_POINT = (1025, 0, 1, 2)


def reserve_scene_maps(tiles: Parts, table: Path, outputs: Outputs) -> dict[Grid, Path]:
    """Beside the table, and named after it and the scene."""
    grids = grids_of(tiles)
    stems = [PurePosixPath(grid.name).stem for grid in grids]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [grid.name.replace("/", ".") for grid in grids]
    paths = [table.with_name(f"{table.stem}.{stem}{MAP_SUFFIX}") for stem in stems]
    return {grid: outputs.file(path, "--out", ".tif") for grid, path in zip(grids, paths, strict=True)}


def rasters_of(tiles: Parts, values: np.ndarray) -> dict[Grid, np.ndarray]:
    """[row, column, ...] for each scene, from `values` [image, ...]. Where there is no tile, it has `no_data`."""
    rasters = {
        grid: np.full((grid.rows, grid.columns, *values.shape[1:]), no_data(values), values.dtype)
        for grid in grids_of(tiles)
    }
    for tile, value in zip(tiles or (), values, strict=False):
        if tile and isinstance(grid := tile.parent, Grid):
            rasters[grid][grid.cell(tile)] = value
    return rasters


def no_data(values: np.ndarray) -> float:
    return np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).max


def write_scene_map(
    path: Path, grid: Grid, raster: np.ndarray, names: Sequence[str], colours: Sequence[str] | None = None
) -> None:
    """Class numbers [row, column] with their `colours`, or else [row, column, band]. The `names` are of either."""
    metadata = ElementTree.Element("GDALMetadata")
    for number, name in enumerate(names):
        band = {"name": "DESCRIPTION", "sample": str(number), "role": "description"}
        item = ElementTree.SubElement(metadata, "Item", {"name": f"CLASS_{number}"} if colours else band)
        # GDAL escapes the text twice.
        item.text = name.replace("&", "&amp;")
    tags: list[Tag] = [
        (_GDAL_METADATA, "s", 0, ElementTree.tostring(metadata, encoding="unicode").encode(), True),
        (_GDAL_NODATA, "s", 0, str(no_data(raster)), True),
        *_georeferencing(grid),
    ]
    colormap = None
    if colours:
        colormap = np.zeros((3, int(no_data(raster)) + 1), np.uint16)
        colormap[:, : len(colours)] = np.array([ImageColor.getrgb(colour) for colour in colours]).T * 257
    bands = raster.ndim == 3 and raster.shape[2] > 1
    with atomic_writer(path) as file:
        tifffile.imwrite(
            file,
            raster if bands else raster.reshape(raster.shape[:2]),
            photometric="palette" if colours else "minisblack",
            planarconfig="contig" if bands else None,
            colormap=colormap,
            compression="zlib",
            software="augwise map",
            metadata=None,
            extratags=tags,
        )


def _georeferencing(grid: Grid) -> list[Tag]:
    """The scene's own, for pixels as large as its tiles."""
    with tifffile.TiffFile(grid.file) as tiff:
        codes = (_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _GEO_KEYS, _GEO_NUMBERS)
        own = tiff.pages.first.tags
        found = {code: np.array(own[code].value).ravel() for code in codes if code in own}
        text = own.valueof(_GEO_TEXT)
    keys = found.get(_GEO_KEYS, np.zeros(0))
    by_centres = _PIXEL_IS_POINT in map(tuple, keys[: len(keys) // 4 * 4].reshape(-1, 4).tolist())
    # The scene's pixel is `side` times the map's, plus this.
    shift = (grid.side - 1) / 2 if by_centres else 0

    if _TRANSFORMATION not in found and _TIE_POINTS not in found and (world := _world_file(grid.file)) is not None:
        found[_TRANSFORMATION] = world
    if len(found.get(_TRANSFORMATION, ())) == 16:
        to_scene = np.diag([grid.side, grid.side, 1.0, 1.0])
        to_scene[:2, 3] = shift
        found[_TRANSFORMATION] = (found[_TRANSFORMATION].reshape(4, 4) @ to_scene).ravel()
    if _TIE_POINTS in found and len(found[_TIE_POINTS]) % 6 == 0:
        points = found[_TIE_POINTS].reshape(-1, 6).astype(float)  # column, row, 0, and x, y, z
        points[:, :2] = (points[:, :2] - shift) / grid.side
        found[_TIE_POINTS] = points.ravel()
    if _PIXEL_SCALE in found:
        found[_PIXEL_SCALE][:2] *= grid.side

    tags: list[Tag] = [
        (code, "H" if code == _GEO_KEYS else "d", len(values), values.tolist(), True) for code, values in found.items()
    ]
    return [*tags, (_GEO_TEXT, "s", 0, text.encode() if isinstance(text, str) else text, True)] if text else tags


def _world_file(scene: Path) -> np.ndarray | None:
    """The transformation in a .tfw file beside the scene, whose origin is the centre of the first pixel."""
    try:
        x_across, y_across, x_down, y_down, x, y = map(float, scene.with_suffix(".tfw").read_text().split())
    except (OSError, ValueError):
        return None
    matrix = np.eye(4)
    matrix[0] = x_across, x_down, 0, x - (x_across + x_down) / 2
    matrix[1] = y_across, y_down, 0, y - (y_across + y_down) / 2
    return matrix.ravel()
