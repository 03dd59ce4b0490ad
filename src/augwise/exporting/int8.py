"""--int8: quantise on some of the user's images, and keep the result only if it labels the others alike."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from augwise.data.catalog import Catalog
from augwise.embeddings.embedder import images_for
from augwise.errors import AugwiseError, InputError
from augwise.exporting.onnx_file import Session
from augwise.exporting.quantization import quantise
from augwise.exporting.results import Int8
from augwise.exporting.shipped import Shipped
from augwise.progress import Progress

_LEAST_AGREEMENT = 0.99
# The shares of the layers that are tried in turn. The first layers stay floats, as their errors grow the most.
_SHARES = (1.0, 0.75, 0.5, 0.25)
_MOST_IMAGES = 750
_FEWEST_IMAGES = 20
_CALIBRATED_SHARE = 1 / 3  # these images set the ranges and choose the share, and the rest only judge
_IMAGES_FOR_RANGES = 32  # more leave the ranges as they are
_BATCH_SIZE = 4


class Calibration:
    """A random sample of DATA, in two parts."""

    def __init__(self, catalog: Catalog, shipped: Shipped, progress: Progress) -> None:
        random = np.random.default_rng(0)
        sample = np.sort(random.permutation(len(catalog.ids))[:_MOST_IMAGES])
        self._images = images_for(shipped.spec, catalog.subset(sample.tolist()), progress)
        self._shipped = shipped
        self._progress = progress

        distinct = random.permutation(np.unique(self._images.keys, return_index=True)[1])
        if len(distinct) < _FEWEST_IMAGES:
            raise InputError(
                f"--int8 needs at least {_FEWEST_IMAGES} different images, and {catalog.name} has {len(distinct)}. "
                "Give a few hundred. They need no labels."
            )
        self._calibrated, self._left_out = np.split(distinct, [math.ceil(_CALIBRATED_SHARE * len(distinct))])

    def quantise(self, source: Path, target: Path) -> Int8:
        """Both files take floats."""
        floats = Session(source)
        share = self._quantise_what_is_safe(floats, source, target)
        integers = Session(target)

        count = len(self._left_out)
        expected = self._labels(floats, self._left_out, "Checking floats")
        agreeing = _count_equal(self._labels(integers, self._left_out, "Checking int8"), expected)
        if agreeing < _LEAST_AGREEMENT * count:
            raise AugwiseError(
                f"With {share:.0%} of the layers in int8, {agreeing} of {count} images ({agreeing / count:.1%}) keep "
                f"the float file's label, and {_LEAST_AGREEMENT:.0%} must. Nothing was written. Leave out --int8. "
                "For a faster file, fit the classifier with a smaller --size."
            )
        if count < 1 / (1 - _LEAST_AGREEMENT):
            self._progress.notice(f"Only {count} images were compared, too few to show 99%. Give a few hundred.")

        image = self._views(self._left_out[:1])
        return Int8(
            layers=share,
            calibration_images=len(self._calibrated),
            images=count,
            agreement=agreeing / count,
            speedup=floats.milliseconds(image) / integers.milliseconds(image),
        )

    def _quantise_what_is_safe(self, floats: Session, source: Path, target: Path) -> float:
        """Write the largest share of layers that keeps the calibration images' labels, or else the smallest."""
        batches = [self._views(part) for part in _batches(self._calibrated[:_IMAGES_FOR_RANGES])]
        expected = self._labels(floats, self._calibrated, "Calibrating")
        for share in _SHARES[:-1]:
            quantise(source, target, batches, share)
            found = self._labels(Session(target), self._calibrated, f"Trying {share:.0%} in int8")
            # Half of the allowance is kept for chance, since the other images must pass too.
            if _count_equal(found, expected) >= (1 + _LEAST_AGREEMENT) / 2 * len(expected):
                return share
        quantise(source, target, batches, _SHARES[-1])
        return _SHARES[-1]

    def _labels(self, session: Session, indices: np.ndarray, task: str) -> np.ndarray:
        labels = []
        with self._progress.task(task, len(indices)) as advance:
            for part in _batches(indices):
                labels.append(self._shipped.labels(session(self._views(part))))
                advance(len(part))
        return np.concatenate(labels)

    def _views(self, indices: np.ndarray) -> np.ndarray:
        return self._shipped.views(self._images.batch(indices)).contiguous().numpy()


def _batches(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[first : first + _BATCH_SIZE] for first in range(0, len(indices), _BATCH_SIZE)]


def _count_equal(found: np.ndarray, expected: np.ndarray) -> int:
    """With several findings, an image counts if all of them are equal."""
    return int((found == expected).reshape(len(expected), -1).all(axis=1).sum())
