"""Score a folder's images with a detector."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from augwise.anomaly.detector import Detector, Measures
from augwise.anomaly.fitting import Sample
from augwise.data.imageset import ImageSet
from augwise.drift.results import Drift
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings import chunks
from augwise.embeddings.patches import PatchExtractor, hottest_points
from augwise.labels.chosen_by import RANDOM, RARE
from augwise.segmentation.features import stretched
from augwise.segmentation.masks import UNMARKED
from augwise.segmentation.objects import Object, objects_of
from augwise.storage.tables import path_cell, text_cell, write_csv

# Of the images to label. They keep a later classifier's expected accuracy honest.
_ONE_RANDOM_IN = 5
_COLUMNS = ("path", "score", "flagged", "x", "y", "skipped")


@dataclass(frozen=True)
class Scored:
    images: ImageSet
    measures: Measures
    flagged: np.ndarray
    points: np.ndarray  # [image, (x, y)]: the hottest, in the file's own pixels
    learnt: np.ndarray  # [image] bool: the detector was fitted on it, so its score flatters

    @property
    def scores(self) -> np.ndarray:
        return self.measures.scores.numpy()

    @classmethod
    def of(cls, images: ImageSet, detector: Detector, extractor: PatchExtractor, sample: Sample | None) -> Scored:
        """`sample` is what the detector was just fitted on, whose patches need not be found again."""
        columns: list[Tensor] = []

        def keep(indices: np.ndarray, patches: Tensor, statistics: Tensor) -> None:
            found = detector.measure(patches, statistics)
            if not columns:
                columns.extend(chunks.empty(len(images), *each.shape[1:]) for each in found)
            for column, values in zip(columns, found, strict=True):
                column[indices] = values

        learnt = np.zeros(len(images), bool)
        if sample is not None:
            row_of = {key: row for row, key in enumerate(sample.images.keys[sample.indices].tolist())}
            learnt = np.isin(images.keys, sample.images.keys[sample.indices])
            for index in np.flatnonzero(learnt):
                row = [row_of[int(images.keys[index])]]
                keep(np.array([index]), sample.patches[row], sample.statistics[row])
        rest = np.flatnonzero(~learnt)
        for batch in extractor.batches(images, rest, "Scoring"):
            keep(rest[batch.rows], batch.patches, pixel_statistics(batch.views))

        measures = Measures(*columns)
        flagged = (measures.scores > detector.threshold).numpy()
        return cls(images, measures, flagged, hottest_points(measures.maps, images.native_shapes), learnt)

    def drift(self, detector: Detector) -> Drift | None:
        """None if there is nothing new to test."""
        rows = np.flatnonzero(~self.learnt)
        return detector.drift(self.measures, rows, self.images.group_ids_of(rows)) if len(rows) else None

    def unfamiliar(self, detector: Detector) -> np.ndarray:
        parts = zip(*(column.split(chunks.ROWS) for column in self.measures), strict=True)
        return torch.cat([detector.unfamiliar(Measures(*part)) for part in parts]).numpy()

    def write(self, path: Path) -> None:
        rows: list[tuple[object, ...]] = []
        for name, score, flagged, (x, y) in zip(self.images.ids, self.scores, self.flagged, self.points, strict=True):
            rows.append((path_cell(name), f"{score:.4f}", "yes" if flagged else "", x, y, ""))
        for file in self.images.skipped:
            rows.append((path_cell(file.path), "", "", "", "", text_cell(file.reason)))
        write_csv(path, _COLUMNS, rows)

    def objects(self, threshold: float) -> Iterator[tuple[str, list[Object]]]:
        """For each flagged image, the regions in which its map is above the threshold."""
        for index in np.flatnonzero(self.flagged):
            shape = tuple(self.images.native_shapes[index].tolist())
            above = (stretched(self.measures.maps[index][None, None], shape)[0, 0] > threshold).numpy()
            if ignore := self.images.reading.ignore:
                above &= ~ignore.mask(shape)
            yield self.images.ids[index], objects_of(np.where(above, np.uint8(0), np.uint8(UNMARKED)), [0])

    def to_label(self, count: int, listed: Collection[str]) -> dict[str, str]:
        """By path, how it was chosen: the highest scores and a few at random, of the images that are not `listed`."""
        images = self.images
        open_to_choice = np.ones(len(images), bool) if images.held_out else images.splits != "test"
        open_to_choice &= ~np.isin(images.ids, list(listed))
        pool = np.random.default_rng(0).permutation(np.flatnonzero(open_to_choice))
        count = min(count, len(pool))
        random = pool[: count // _ONE_RANDOM_IN].tolist()
        others = pool[len(random) :]
        highest = others[np.argsort(-self.scores[others])].tolist()
        chosen = {}
        for place in range(1, count + 1):
            source, how = (highest, RARE) if place % _ONE_RANDOM_IN else (random, RANDOM)
            chosen[images.ids[source.pop(0)]] = how
        return chosen
