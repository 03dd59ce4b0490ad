"""One pass over a folder: each image's mask is measured and written, and then forgotten."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.data.decode.scenes import scene_place
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.parts import Grid, grids_of
from augwise.drift.reference import Reference
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings import chunks
from augwise.errors import InputError
from augwise.progress import Advance
from augwise.segmentation.features import FeatureExtractor, Features
from augwise.segmentation.head import mask_of
from augwise.segmentation.marks import Marks, tile_of, whole_name, whole_shape, window_of
from augwise.segmentation.masks import UNMARKED, write_mask, write_scene_mask
from augwise.segmentation.objects import Object, write_objects
from augwise.segmentation.scores import Comparison
from augwise.segmentation.segmenter import Segmenter
from augwise.storage.tables import path_cell, text_cell, write_csv

# A scene's mask is held whole, so that an object may cross its tiles. Finding the objects takes six bytes a pixel.
_MOST_SCENE_PIXELS = 1_000_000_000
_TYPICAL = 18
_LEAST_SURE = 6


class Row(NamedTuple):
    """Of an image, or of a whole scene."""

    path: str
    indices: range  # the image, or its tiles
    areas: np.ndarray  # [class]: shares of the pixels that have a class
    counts: np.ndarray


class Shown(NamedTuple):
    """An image for the report."""

    doubt: float  # the share of its pixels that the probabilities expect to be wrong
    image: int
    mask: np.ndarray


def require_bounded_scenes(catalog: Catalog) -> None:
    for grid in grids_of(catalog.parts):
        if grid.height * grid.width > _MOST_SCENE_PIXELS:
            raise InputError(
                f"{grid.name} has {grid.width:,} x {grid.height:,} px, and a mask may have {_MOST_SCENE_PIXELS:,}. "
                "Cut it into parts or shrink it, as gdal_translate does."
            )


@dataclass
class Measurement:
    images: ImageSet
    segmenter: Segmenter
    extractor: FeatureExtractor
    learnt: Mapping[int, Features]  # of the images that it was just fitted on
    marks: Marks | None
    maps: Mapping[str, Path]  # by `whole_name`, where to write its mask

    rows: list[Row] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)  # with the masks that were not learnt from
    typical: list[Shown] = field(default_factory=list)
    least_sure: list[Shown] = field(default_factory=list)  # of those that were not learnt from
    embeddings: Tensor = field(init=False)
    statistics: Tensor = field(init=False)

    def run(self, objects_table: Path) -> None:
        self.extractor.notice_stretched(self.images, np.arange(len(self.images)))
        with self.extractor.progress.task("Segmenting", len(self.images)) as advance:
            write_objects(objects_table, self._objects(advance), self.segmenter.info.legend.names)

    def _objects(self, advance: Advance) -> Iterator[tuple[str, list[Object]]]:
        images, legend, counting = self.images, self.segmenter.info.legend, self.segmenter.info.counting
        class_count = len(legend.names)
        for name, group in groupby(range(len(images)), partial(whole_name, images)):
            first, *others = group
            indices = range(first, first + 1 + len(others))
            mask = np.full(whole_shape(images, first), UNMARKED, np.uint8)
            for index in indices:
                mask[window_of(images, index)] = self._mask(index)
                advance()

            objects = counting.objects(mask, class_count)
            numbers = np.array([each.number for each in objects], np.int64)
            areas = np.array([np.count_nonzero(mask == number) for number in range(class_count)])
            self.rows.append(Row(name, indices, areas / max(1, areas.sum()), np.bincount(numbers, None, class_count)))
            if self.marks and name in self.marks and self.learnt.keys().isdisjoint(indices):
                comparison = Comparison.of(self.marks.whole(images, first), mask, class_count, counting)
                self.comparisons += [comparison] * bool(comparison.confusion.any())
            if (tile := tile_of(images, first)) and isinstance(tile.parent, Grid):
                write_scene_mask(self.maps[name], mask, legend, scene_place(tile.parent.file))
            elif name in self.maps:
                write_mask(self.maps[name], mask, legend, predicted=True)
            yield name, objects

    def _mask(self, index: int) -> np.ndarray:
        images = self.images
        features = self.learnt[index] if index in self.learnt else self.extractor.of_image(images, index)
        statistics = pixel_statistics(features.view)
        if index == 0:
            self.embeddings = chunks.empty(len(images), features.embedding.shape[1])
            self.statistics = chunks.empty(len(images), statistics.shape[1])
        self.embeddings[index], self.statistics[index] = features.embedding[0], statistics[0]

        probabilities = self.segmenter.head(features)
        mask = mask_of(probabilities, images.native_shapes[index], images.reading.ignore)
        step = max(1, len(mask) // probabilities.shape[2])
        shown = Shown(1 - float(probabilities.amax(dim=1).mean()), index, mask[::step, ::step].copy())
        if index not in self.learnt:
            self.least_sure = heapq.nlargest(_LEAST_SURE, [*self.least_sure, shown], key=lambda each: each.doubt)
        if index in evenly_spaced(np.arange(len(images)), _TYPICAL):
            self.typical.append(shown)
        return mask

    def unfamiliar(self, reference: Reference) -> np.ndarray:
        """[image] bool."""
        parts = zip(self.embeddings.split(chunks.ROWS), self.statistics.split(chunks.ROWS), strict=True)
        return torch.cat([reference.unfamiliar(*part) for part in parts]).numpy()

    def write(self, path: Path, unfamiliar: np.ndarray) -> None:
        """A scene is unfamiliar if most of its tiles are."""
        names = self.segmenter.info.legend.names
        header = ["path", *(f"{kind}_{name}" for kind in ("area", "count") for name in names), "unfamiliar", "skipped"]
        rows: list[list[object]] = []
        for row in self.rows:
            flag = "yes" if unfamiliar[row.indices].mean() > 0.5 else ""
            rows.append([path_cell(row.path), *(f"{area:.6f}" for area in row.areas), *row.counts, flag, ""])
        for file in self.images.skipped:
            rows.append([path_cell(file.path), *[""] * (len(header) - 2), text_cell(file.reason)])
        write_csv(path, header, rows)
