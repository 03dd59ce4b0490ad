"""The answers for a scene's tiles as a raster, with one pixel for each tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ImageColor

from augwise.data.decode.rasters import unplaced_allowed
from augwise.data.decode.scenes import scene_place
from augwise.data.parts import Grid, Parts, grids_of
from augwise.sources.scenes import MAP_SUFFIX
from augwise.storage.files import write_bytes
from augwise.storage.outputs import Outputs


def reserve_scene_maps(parts: Parts, table: Path, outputs: Outputs) -> dict[Grid, Path]:
    """Beside the table, and named after it and the scene."""
    grids = grids_of(parts)
    stems = [PurePosixPath(grid.name).stem for grid in grids]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [grid.name.replace("/", ".") for grid in grids]
    paths = [table.with_name(f"{table.stem}.{stem}{MAP_SUFFIX}") for stem in stems]
    return {grid: outputs.file(path, "--out", ".tif") for grid, path in zip(grids, paths, strict=True)}


def rasters_of(parts: Parts, values: np.ndarray) -> dict[Grid, np.ndarray]:
    """[row, column, ...] for each scene, from `values` [image, ...]. Where there is no tile, it has no data."""
    rasters = {
        grid: np.full((grid.rows, grid.columns, *values.shape[1:]), _no_data(values), values.dtype)
        for grid in grids_of(parts)
    }
    for part, value in zip(parts or (), values, strict=False):
        if part and isinstance(grid := part.parent, Grid):
            rasters[grid][grid.cell(part)] = value
    return rasters


def _no_data(values: np.ndarray) -> float:
    return np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).max


def write_scene_maps(
    paths: Mapping[Grid, Path],
    parts: Parts,
    values: np.ndarray,
    names: Sequence[str],
    colours: Sequence[str] | None = None,
) -> list[str]:
    """Of class numbers [image] with their `colours`, or else [image, band]. The `names` are of either."""
    rasters = rasters_of(parts, values)
    for grid, raster in rasters.items():
        _write_map(paths[grid], grid, raster, names, colours)
    return [str(paths[grid]) for grid in rasters]


def _write_map(
    path: Path, grid: Grid, raster: np.ndarray, names: Sequence[str], colours: Sequence[str] | None = None
) -> None:
    import rasterio

    bands = np.atleast_3d(raster).transpose(2, 0, 1)
    form = {"count": len(bands), "height": grid.rows, "width": grid.columns, "dtype": bands.dtype}
    form |= {"nodata": _no_data(raster), "photometric": "palette" if colours else "minisblack", **_place(grid)}
    with rasterio.Env(GDAL_PAM_ENABLED="NO"), rasterio.MemoryFile() as memory:
        with unplaced_allowed(), memory.open(driver="GTiff", compress="deflate", **form) as written:
            written.update_tags(TIFFTAG_SOFTWARE="augwise map")
            if colours:
                written.update_tags(**{f"CLASS_{number}": name for number, name in enumerate(names)})
                written.write_colormap(1, dict(enumerate(map(ImageColor.getrgb, colours))))
            else:
                written.descriptions = names
            written.write(bands)
        write_bytes(path, memory.read())


def _place(grid: Grid) -> dict[str, Any]:
    """The scene's own, for pixels as large as its tiles."""
    from rasterio import CRS, Affine

    place = scene_place(grid.file)
    if "transform" in place:
        a, b, left, d, e, top = place["transform"][:6]
        place["transform"] = Affine(a * grid.side, b * grid.side, left, d * grid.side, e * grid.side, top)
    for point in place.get("gcps", ()):
        point.row, point.col = point.row / grid.side, point.col / grid.side
    return place | {"crs": place.get("crs") or CRS()}  # rasterio writes no control points without one
