"""The parts of a report that need the images. A run stores them, so its page can be rebuilt without the data."""

from __future__ import annotations

import numpy as np
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from augwise.data.imageset import NO_LABEL, ImageSet, evenly_spaced
from augwise.data.neighbours import nearest
from augwise.embeddings.chunks import rows_of
from augwise.report import charts
from augwise.report.pictures import picture_uri, sample_views, view_picture
from augwise.report.tsne import tsne
from augwise.views.policy import Policy
from augwise.views.render import render_clean

_ROWS, _COLUMNS = 6, 7
_QUERIES, _RIVAL_COLUMNS = 10, 4
_MAP_POINTS, _FEWEST_UNSEEN, _MOSAIC_CELLS, _MOSAIC_CELL = 1000, 200, 18, 56
_THUMBNAIL, _LARGEST_VIEW = 96, 224


class Tile(BaseModel):
    uri: str
    path: str
    label: str | None = None


Rows = list[list[Tile]]


class DiagnosisFigures(BaseModel):
    least_aligned: Rows = []  # an image, then its two least similar views
    outsiders: dict[str, Rows] = {}  # by class: some of its main part, and those furthest outside
    closest: list[Rows] = []  # by pair of classes: the borderline images of each


class Figures(BaseModel):
    diagnoses: dict[str, DiagnosisFigures] = {}
    views: Rows = []
    neighbours: Rows = []
    rivals: dict[str, Rows] = {}  # by evaluation: an image, one model's neighbours, then as many of another's
    map_points: int = 0
    mosaic: str | None = None
    mosaic_paths: list[list[str]] = []  # [row][column], empty where the mosaic shows no image
    scatter: str | None = None
    legend: dict[str, str] = {}  # class name to colour
    more_classes: bool = False  # than the legend has colours for, or images without one


def view_rows(images: ImageSet, policy: Policy, size: int, seed: int) -> Rows:
    rows = sample_views(images, policy, size, seed, _ROWS, _COLUMNS)
    for row in rows.values():
        for picture in row:
            picture.thumbnail((_LARGEST_VIEW, _LARGEST_VIEW))
    return [[tile(images, index, picture) for picture in row] for index, row in rows.items()]


def embedding_figures(images: ImageSet, features: Tensor) -> Figures:
    mapped = _images_to_map(images)
    points = tsne(features[mapped])
    shown, cells = _images_by_cell(mapped, points), range(_MOSAIC_CELLS)
    figures = Figures(
        neighbours=_neighbour_rows(images, features),
        map_points=len(mapped),
        mosaic=picture_uri(_mosaic(images, shown)),
        mosaic_paths=[[images.ids[shown[x, y]] if (x, y) in shown else "" for x in cells] for y in cells],
    )
    if (labels := images.target) is not None:
        codes = labels.codes[mapped]
        counts = np.bincount(codes[codes != NO_LABEL], minlength=len(labels.classes))
        largest = sorted(np.argsort(-counts, kind="stable")[: len(charts.PALETTE)].tolist())
        colours = dict(zip(largest, charts.PALETTE, strict=False))
        figures.legend = {labels.classes[code]: colour for code, colour in colours.items()}
        figures.more_classes = not colours.keys() >= set(codes.tolist())
        figures.scatter = charts.scatter_chart(points, [colours.get(code, charts.NEUTRAL) for code in codes])
    return figures


def _images_to_map(images: ImageSet) -> np.ndarray:
    """Those that training never saw, where there are enough. Else the labelled ones, drawn over the others."""
    if len(unseen := images.indices("val", "test")) >= _FEWEST_UNSEEN:
        return evenly_spaced(unseen, _MAP_POINTS)
    everything = np.arange(len(images))
    known = images.target.among(everything) if images.target else everything[:0]
    shown = evenly_spaced(known, _MAP_POINTS)
    return np.concatenate([evenly_spaced(np.setdiff1d(everything, known), _MAP_POINTS - len(shown)), shown])


def rival_neighbours(images: ImageSet, features: Tensor, other_features: Tensor) -> Rows:
    pairs = zip(_neighbour_rows(images, features), _neighbour_rows(images, other_features), strict=True)
    return [ours[: 1 + _RIVAL_COLUMNS] + theirs[1 : 1 + _RIVAL_COLUMNS] for ours, theirs in pairs]


def _neighbour_rows(images: ImageSet, features: Tensor) -> Rows:
    candidates = images.indices("val", "test") if len(images.indices("val", "test")) else np.arange(len(images))
    bank = images.training_indices if len(images.training_indices) else np.arange(len(images))
    if images.target is not None:  # so that the queries cover the classes
        candidates = candidates[images.target.codes[candidates].argsort(kind="stable")]
    queries = evenly_spaced(candidates, _QUERIES)
    # No image is its own neighbour, nor is any of its group.
    group_ids = np.arange(len(images)) if images.group_ids is None else images.group_ids
    most = _COLUMNS + int(np.bincount(group_ids)[group_ids[queries]].max())
    _, found = nearest(features[queries], rows_of(features, bank), min(most, len(bank)))
    rows = []
    for query, neighbours in zip(queries, bank[found.numpy()], strict=True):
        row = np.array([query, *neighbours[group_ids[neighbours] != group_ids[query]][:_COLUMNS]])
        rows.append(tiles(images, row))
    return rows


def tiles(images: ImageSet, indices: np.ndarray) -> list[Tile]:
    pictures = _thumbnails(images, indices, min(_THUMBNAIL, int(images.shapes[indices].min(axis=1).max())))
    return [tile(images, index, picture) for index, picture in zip(indices, pictures, strict=True)]


def _images_by_cell(indices: np.ndarray, points: np.ndarray) -> dict[tuple[int, int], int]:
    """The map as a grid, each cell showing the image nearest to its middle."""
    cells = np.minimum(points * _MOSAIC_CELLS, _MOSAIC_CELLS - 1).astype(int)
    off_middle = np.abs(points * _MOSAIC_CELLS - cells - 0.5).sum(axis=1)
    return {tuple(cells[point].tolist()): indices[point] for point in np.argsort(-off_middle)}


def _mosaic(images: ImageSet, shown: dict[tuple[int, int], int]) -> Image.Image:
    mosaic = Image.new("RGB", (_MOSAIC_CELLS * _MOSAIC_CELL,) * 2, "white")
    pictures = _thumbnails(images, np.array(list(shown.values())), _MOSAIC_CELL - 2)
    for (x, y), picture in zip(shown, pictures, strict=True):
        mosaic.paste(picture, (x * _MOSAIC_CELL + 1, y * _MOSAIC_CELL + 1))
    return mosaic


def _thumbnails(images: ImageSet, indices: np.ndarray, size: int) -> list[Image.Image]:
    return [view_picture(view) for view in render_clean(images.batch(indices), max(2, size))]


def tile(images: ImageSet, index: int, picture: Image.Image) -> Tile:
    label = images.target.name(index) if images.target is not None else None
    return Tile(uri=picture_uri(picture), path=images.ids[index], label=label)
