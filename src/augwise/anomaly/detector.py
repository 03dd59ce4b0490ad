"""A fitted detector as a module and as a file, and joined to its encoder."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from augwise.anomaly.threshold import FalseAlarms, tolerance_bound
from augwise.data.pixels import PixelRange
from augwise.data.reading import Reading
from augwise.drift.detection import detect_drift, frozen_camera
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.results import Drift
from augwise.drift.statistics import pixel_statistics
from augwise.drift.unfamiliar import within
from augwise.embeddings.patches import spec_under
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.patches import Layout, PatchDistances
from augwise.models.registry import ModelLike, encoder_of_file
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.storage.tensors import read_tensors, write_tensors

# An image's score is the mean of this many of its hottest patches, so that one odd patch raises no alarm.
_HOTTEST = 4
# A small map has one of them for this many patches.
_PATCHES_PER_HOTTEST = 64
IMAGES_AT_ONCE = 8


def embeddings_of(patches: Tensor) -> Tensor:
    """[N, feature]: what the test for drift takes for an image's embedding."""
    return patches.mean(dim=(1, 2))


def image_scores(maps: Tensor) -> Tensor:
    """[N] of maps [N, rows, columns]."""
    count = min(_HOTTEST, max(1, maps.shape[1] * maps.shape[2] // _PATCHES_PER_HOTTEST))
    return maps.flatten(1).topk(count).values.mean(dim=1)


def backgrounds_of(maps: Tensor, ignored: int) -> Tensor:
    """[N]: the mean of the cooler half of each map, which a fault hardly moves. So many `ignored` patches hold 0."""
    count = max(1, (maps.shape[1] * maps.shape[2] - ignored) // 2)
    return maps.flatten(1).topk(ignored + count, largest=False).values.sum(dim=1) / count


def ignored_patches(reading: Reading, grid: Sequence[int]) -> np.ndarray:
    """[rows, columns] bool: those whose middle lies in the region to ignore."""
    return reading.ignore.mask(grid) if reading.ignore else np.zeros(grid, bool)


def fault_factors(patches: Tensor, likeness: Tensor) -> Tensor:
    """From 1 to 2, as a patch is like the marked faults. None is lower, so a fault of another kind still shows."""
    return 1 + (patches @ likeness[:-1] + likeness[-1]).sigmoid()


class DetectorInfo(BaseModel):
    """What is stored beside the tensors."""

    encoder: str  # a fingerprint
    layout: Layout
    value_range: PixelRange | None
    reading: Reading
    good_images: int
    # Nobody said that they were good: they were the least unusual of a mixed folder.
    presumed_good: bool
    # The distance that becomes a score of 1, which is that of a typical good image.
    unit: float
    background: float  # of a typical good image, as a score
    # Of good images, each by centres that were found without it and its group. They are in ascending order.
    left_out_scores: list[float]
    left_out_groups: list[int]
    false_alarms: float  # the share that was asked for
    threshold: float = math.inf  # until `Detector.with_false_alarms` sets it
    expected_false_alarms: FalseAlarms | None = None  # None if the threshold is no bound
    reference: ReferenceInfo
    marked_images: int = 0  # whose marks it learnt from


class Measures(NamedTuple):
    """What a detector finds in some images, with a row for each."""

    maps: Tensor  # [image, rows, columns]
    scores: Tensor
    backgrounds: Tensor  # a typical good image has 1
    embeddings: Tensor
    statistics: Tensor


class Detector(nn.Module):
    """Patches [N, rows, columns, feature] to maps [N, rows, columns]. It holds means, and nothing of any one image."""

    edges: Tensor  # [rows, columns]: how many times higher good images score at a border or a seam
    ignored: Tensor  # [rows, columns] bool: a map holds 0 there
    likeness: Tensor | None  # for `fault_factors`, if faults were marked

    def __init__(
        self,
        info: DetectorInfo,
        distances: PatchDistances,
        edges: Tensor,
        reference: Reference,
        likeness: Tensor | None,
    ) -> None:
        super().__init__()
        self.info = info
        self.threshold = info.threshold
        self.distances = distances
        self.reference = reference
        self.register_buffer("edges", edges)
        self.register_buffer("likeness", likeness)
        ignored = ignored_patches(info.reading, edges.shape)
        self._ignored_count = int(ignored.sum())
        self.register_buffer("ignored", torch.tensor(ignored), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        maps = (self.distances(patches) / self.edges / self.info.unit).masked_fill(self.ignored, 0)
        return maps if self.likeness is None else maps * fault_factors(patches, self.likeness)

    def measure(self, patches: Tensor, statistics: Tensor) -> Measures:
        maps = self(patches)
        backgrounds = backgrounds_of(maps, self._ignored_count) / self.info.background
        return Measures(maps, image_scores(maps), backgrounds, embeddings_of(patches), statistics)

    def has_fault(self, found: Measures) -> Tensor:
        """Booleans [N]: the image is flagged for one place, and not because all of it has changed."""
        return (found.scores > self.threshold) & ~_changed_throughout(found.backgrounds, found.scores)

    def unfamiliar(self, found: Measures) -> Tensor:
        """Booleans [N]: the image is unlike the good ones, and no fault explains that."""
        return self.reference.unfamiliar(found.embeddings, found.statistics) & ~self.has_fault(found)

    def drift(self, found: Measures, rows: np.ndarray, groups: np.ndarray | None = None) -> Drift:
        """Of these rows, whose `groups` are given. Faults are no drift, so the images that have one are left out."""
        if frozen := frozen_camera(self.reference, found.statistics[rows]):
            return frozen
        sound = ~self.has_fault(found).numpy()[rows]
        rows = rows[sound]
        if not len(rows):
            return Drift(checked=False, notes=["Every image has a fault, so none was left to check for drift."])
        groups = None if groups is None else groups[sound]
        drift = detect_drift(self.reference, found.embeddings[rows], found.statistics[rows], groups=groups)
        # The model tells one batch of parts from the next. That is no harm while they look and score alike.
        as_usual = not _changed_throughout(found.backgrounds[rows].median(), self.threshold)
        if drift.codes == ["embeddings"] and as_usual:
            return Drift(notes=["The model can tell these images from the good ones, but they score alike."])
        return drift

    def with_false_alarms(self, share: float) -> Detector:
        scores, groups = np.array(self.info.left_out_scores), np.array(self.info.left_out_groups)
        threshold, expected = tolerance_bound(scores, groups, share)
        # A mixed folder's scores include faint faults and lack the oddest good images, so they promise nothing.
        promised = None if self.info.presumed_good else expected
        changes = {"false_alarms": share, "threshold": threshold, "expected_false_alarms": promised}
        return Detector(self.info.model_copy(update=changes), self.distances, self.edges, self.reference, self.likeness)

    def save(self, path: Path) -> None:
        write_tensors(path, "detector", self.state_dict(), self.info.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Detector:
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"{path} is no file. Give the .detector.safetensors that augwise anomalies wrote.")
        tensors, header = read_tensors(path, "detector")
        try:
            if "threshold" not in header:
                _migrate_version_1(tensors, header)
            info = DetectorInfo.model_validate(header)
            distances = PatchDistances(**within(tensors, "distances"))
            reference = Reference(info.reference, within(tensors, "reference"))
            return cls(info, distances, tensors["edges"], reference, tensors.get("likeness"))
        except (ValidationError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on good images.") from None


def _changed_throughout(backgrounds: Tensor, scores: Tensor | float) -> Tensor:
    """Other light or noise raises the background about as much as the score, and a fault by far less.

    The line is drawn halfway, in the logarithm.
    """
    return backgrounds.square() > scores


def _migrate_version_1(tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """It keeps its scores, and its threshold: a quantile at 85% of the share, or an exponential tail beyond the top."""
    scores = np.array(header["left_out_scores"])
    chance = 0.85 * header["false_alarms"]
    threshold = np.quantile(scores, 1 - chance, method="weibull")
    if (rank := chance * (len(scores) + 1)) < 1:
        tail = min(len(scores) - 1, max(3, len(scores) // 4))
        threshold = scores[-1] - (scores[-tail:] - scores[-tail - 1]).mean() * math.log(rank)
    # The background was not stored. A usual patch's distance stands in: the whitening's ridge was the mean variance.
    variances = 1 / tensors["distances.whitening"].square().sum(dim=0)
    usual_distance = (1 - variances.mean() / 2 / variances).sum().sqrt()
    tensors["edges"] = torch.ones(1, 1)
    header.update(
        threshold=float(threshold),
        left_out_groups=list(range(len(scores))),
        background=float(usual_distance) / header["unit"],
    )


class ImageDetector(nn.Module):
    """A module from images to the scores that `anomalies` gives them.

    Get one from `augwise.load(MODEL, classifier=DETECTOR)`. It takes floats 0..1 [N,C,*shape] and returns [N].

    Attributes
    ----------
    shape : (int, int)
        The height and width to resize the whole of each image to.
    threshold : float
        An image with a higher score is flagged.
    spec : EncoderSpec
        How images are prepared: `channels` and `value_range`. If there is a region to `ignore`, pass each image
        through `spec.ignore.blank` before you resize it.
    encoder : Encoder
        The module that gives the patches.
    """

    def __init__(self, encoder: Encoder, detector: Detector) -> None:
        super().__init__()
        self.encoder = encoder
        self.detector = detector
        self.shape = detector.info.layout.shape
        self.threshold = detector.threshold

    @property
    def spec(self) -> EncoderSpec:
        info = self.detector.info
        return spec_under(info.layout, self.encoder).of_classifier(info.value_range, info.reading)

    def forward(self, images: Tensor) -> Tensor:
        return image_scores(self.detector(self._patches(images)))

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """From one pass: `score`, `flagged` and `unfamiliar` [N], and the `map` [N, rows, columns] of patch scores."""
        found = self._measure(images)
        flagged = found.scores > self.threshold
        unfamiliar = self.detector.unfamiliar(found)
        return {"score": found.scores, "flagged": flagged, "map": found.maps, "unfamiliar": unfamiliar}

    @torch.no_grad()
    def drift(self, images: Tensor) -> Drift:
        """Whether these images, best 30 or more, differ from the good ones in more than their faults."""
        batches = [self._measure(batch) for batch in images.split(IMAGES_AT_ONCE)]
        found = Measures(*(torch.cat(column).cpu() for column in zip(*batches, strict=True)))
        return copy.deepcopy(self.detector).cpu().drift(found, np.arange(len(images)))

    def _measure(self, images: Tensor) -> Measures:
        return self.detector.measure(self._patches(images), pixel_statistics(images))

    def _patches(self, images: Tensor) -> Tensor:
        if tuple(images.shape[2:]) != self.shape:
            height, width = self.shape
            raise InputError(f"Got images of shape {list(images.shape)}. Resize them to [N,C,{height},{width}].")
        return self.detector.info.layout.patches(self.encoder, images)

    @classmethod
    def load(cls, model: ModelLike, path: str | os.PathLike[str], progress: Progress | None = None) -> ImageDetector:
        """The detector is refused by any encoder but its own."""
        detector = Detector.load(path)
        encoder = encoder_of_file(model, detector.info.encoder, path, progress)
        return cls(encoder, detector.to(encoder.mean.device)).eval()
