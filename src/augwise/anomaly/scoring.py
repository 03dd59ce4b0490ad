"""Score a folder's images with a detector."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from augwise.anomaly.detector import Detector, embeddings_of, image_scores
from augwise.anomaly.fitting import Sample
from augwise.data.imageset import ImageSet
from augwise.drift.causes import looks_sentence
from augwise.drift.detection import detect_drift
from augwise.drift.results import Drift
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings import chunks
from augwise.embeddings.maps import hottest_points
from augwise.embeddings.patches import PatchExtractor
from augwise.labels.chosen_by import RANDOM, RARE

# Of the images to label. They keep a later classifier's expected accuracy honest.
_ONE_RANDOM_IN = 5
# If no more than this share of the images pass, a change to all of them is likelier than so many faults.
_FEWEST_PASSED = 0.15
# New images score as usual if their median is under this quantile of the good images' scores.
_USUAL_QUANTILE = 0.75


@dataclass(frozen=True)
class Scored:
    images: ImageSet
    maps: Tensor  # [image, rows, columns]
    scores: np.ndarray
    flagged: np.ndarray
    points: np.ndarray  # [image, (x, y)]: the hottest, in the file's own pixels
    learnt: np.ndarray  # [image] bool: the detector was fitted on it, so its score flatters
    embeddings: Tensor
    statistics: Tensor

    @classmethod
    def of(cls, images: ImageSet, detector: Detector, extractor: PatchExtractor, sample: Sample | None) -> Scored:
        """`sample` is what the detector was just fitted on, whose patches need not be found again."""
        columns: list[Tensor] = []

        def keep(indices: np.ndarray, patches: Tensor, statistics: Tensor) -> None:
            found = (detector(patches), embeddings_of(patches), statistics)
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

        maps, embeddings, statistics = columns
        scores = torch.cat([image_scores(part) for part in maps.split(chunks.ROWS)]).numpy()
        points = hottest_points(maps, images.native_shapes)
        return cls(images, maps, scores, scores > detector.threshold, points, learnt, embeddings, statistics)

    def drift(self, detector: Detector) -> Drift | None:
        """None if there is nothing new to test. Faults are no drift, so flagged images count only if most are."""
        rows = np.flatnonzero(~self.learnt)
        if not len(rows):
            return None
        passed = rows[~self.flagged[rows]]
        if len(passed) > _FEWEST_PASSED * len(rows):
            rows = passed
        groups = self.images.group_ids_of(rows)
        drift = detect_drift(detector.reference, self.embeddings[rows], self.statistics[rows], groups=groups)
        # The model tells one batch of parts from the next. That is no harm while they look and score alike.
        usual = np.quantile(detector.info.left_out_scores, _USUAL_QUANTILE)
        looks_alike = drift.causes == [looks_sentence([])]
        if looks_alike and np.median(self.scores[rows]) <= usual:
            return Drift(notes=["The model can tell these images from the good ones, but they score no higher."])
        return drift

    def unfamiliar(self, detector: Detector) -> np.ndarray:
        parts = zip(self.embeddings.split(chunks.ROWS), self.statistics.split(chunks.ROWS), strict=True)
        return torch.cat([detector.reference.unfamiliar(*part) for part in parts]).numpy()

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
