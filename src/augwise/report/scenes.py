"""A scene's map of classes, as a file and on the page of `predict`."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from augwise.data.imageset import ImageSet
from augwise.data.parts import Grid
from augwise.prediction.scene_maps import rasters_of, write_scene_maps
from augwise.report.exploration import distinct_colours
from augwise.report.pictures import data_uri, picture_uri, whole_picture

_MOST_SCENES = 6  # on a page
_LONGEST_SIDE = 900  # of a scene's picture, in pixels
_QUALITY = 80


@dataclass(frozen=True)
class ScenePictures:
    name: str
    scene: str  # the URI of its picture
    classes: str  # and of its map
    legend: dict[str, tuple[str, float]]  # by class, its colour and its share of the tiles


def write_class_maps(paths: Mapping[Grid, Path], images: ImageSet, classes: list[str], labels: np.ndarray) -> list[str]:
    """With several findings, there is a band of 0 and 1 for each. A number has no `classes`. Returns the files."""
    if not classes:
        return write_scene_maps(paths, images.parts, labels, ["value"])
    colours = None if labels.ndim == 2 else distinct_colours(len(classes))
    dtype = np.min_scalar_type(len(classes))  # its largest value is left for no data
    return write_scene_maps(paths, images.parts, labels.astype(dtype), classes, colours)


def scene_pictures(images: ImageSet, classes: list[str], labels: np.ndarray) -> list[ScenePictures]:
    """Of the first few scenes. Several findings and numbers have no one colour, so they get none."""
    if images.parts is None or labels.ndim == 2 or not classes:
        return []
    colours = distinct_colours(len(classes))
    opaque = [ImageColor.getcolor(colour, "RGBA") for colour in colours]
    palette = np.array([*opaque, (0, 0, 0, 0)], np.uint8)
    pictures = []
    for grid, raster in list(rasters_of(images.parts, labels).items())[:_MOST_SCENES]:
        numbers = np.minimum(raster, len(classes))
        counts = np.bincount(numbers.ravel(), minlength=len(classes))[: len(classes)]
        present = [code for code in np.argsort(-counts, kind="stable") if counts[code]]
        content = io.BytesIO()
        Image.fromarray(palette[numbers]).save(content, "PNG")
        found = ScenePictures(
            name=grid.name,
            scene=picture_uri(_overview(images, grid), _QUALITY),
            classes=data_uri(content.getvalue(), "image/png"),
            legend={classes[code]: (colours[code], counts[code] / counts.sum()) for code in present},
        )
        pictures.append(found)
    return pictures


def _overview(images: ImageSet, grid: Grid) -> Image.Image:
    """The tiles, small and side by side."""
    side = max(1, _LONGEST_SIDE // max(grid.rows, grid.columns))
    overview = Image.new("RGBA", (grid.columns * side, grid.rows * side))
    for index, tile in enumerate(images.parts or ()):
        if tile and tile.parent is grid:
            row, column = grid.cell(tile)
            picture = whole_picture(images.batch(np.array([index])), 0)
            overview.paste(picture.resize((side, side), Image.Resampling.BOX), (column * side, row * side))
    return overview
