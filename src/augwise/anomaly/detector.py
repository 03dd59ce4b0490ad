"""A fitted detector as a module and as a file, and joined to its encoder."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from augwise.data.pixels import PixelRange
from augwise.data.reading import Reading
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.statistics import pixel_statistics
from augwise.drift.unfamiliar import conformal_limit, within
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.patches import Layout, PatchDistances
from augwise.models.registry import ModelLike, as_encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.storage.tensors import read_tensors, write_tensors

# An image's score is the mean of this many of its hottest patches, so that one odd patch raises no alarm.
_HOTTEST = 4
# A small map has one of them for this many patches.
_PATCHES_PER_HOTTEST = 64
# The threshold aims at this share of the false alarms asked for, since new parts vary more than those at hand.
_CAUTION = 0.85


def embeddings_of(patches: Tensor) -> Tensor:
    """[N, feature]: what the test for drift takes for an image's embedding."""
    return patches.mean(dim=(1, 2))


def image_scores(maps: Tensor) -> Tensor:
    """[N] of maps [N, rows, columns]."""
    count = min(_HOTTEST, max(1, maps.shape[1] * maps.shape[2] // _PATCHES_PER_HOTTEST))
    return maps.flatten(1).topk(count).values.mean(dim=1)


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
    # Of good images, each by centres that were found without it and its group. They are in ascending order.
    left_out_scores: list[float]
    false_alarms: float
    reference: ReferenceInfo

    @property
    def threshold(self) -> float:
        """A new good image scores above it with about the chance `false_alarms`."""
        chance = _CAUTION * self.false_alarms
        if chance * (len(self.left_out_scores) + 1) < 1:
            return conformal_limit(torch.tensor(self.left_out_scores), chance)
        # Interpolated, or among 32 good images a single odd one would set the threshold alone.
        return float(np.quantile(self.left_out_scores, 1 - chance, method="weibull"))


class Detector(nn.Module):
    """Patches [N, rows, columns, feature] to maps [N, rows, columns]. It holds means, and nothing of any one image."""

    def __init__(self, info: DetectorInfo, distances: PatchDistances, reference: Reference) -> None:
        super().__init__()
        self.info = info
        self.threshold = info.threshold
        self.distances = distances
        self.reference = reference

    def forward(self, patches: Tensor) -> Tensor:
        return self.distances(patches) / self.info.unit

    def with_false_alarms(self, share: float) -> Detector:
        return Detector(self.info.model_copy(update={"false_alarms": share}), self.distances, self.reference)

    def save(self, path: Path) -> None:
        write_tensors(path, "detector", self.state_dict(), self.info.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Detector:
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"{path} is no file. Give the .detector.safetensors that augwise anomalies wrote.")
        tensors, header = read_tensors(path, "detector")
        try:
            info = DetectorInfo.model_validate(header)
            distances = PatchDistances(**within(tensors, "distances"))
            return cls(info, distances, Reference(info.reference, within(tensors, "reference")))
        except (ValidationError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on good images.") from None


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
        How images are prepared: `channels` and `value_range`.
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
        patches = self._patches(images)
        maps = self.detector(patches)
        scores = image_scores(maps)
        unfamiliar = self.detector.reference.unfamiliar(embeddings_of(patches), pixel_statistics(images))
        return {"score": scores, "flagged": scores > self.threshold, "map": maps, "unfamiliar": unfamiliar}

    def _patches(self, images: Tensor) -> Tensor:
        if tuple(images.shape[2:]) != self.shape:
            height, width = self.shape
            raise InputError(f"Got images of shape {list(images.shape)}. Resize them to [N,C,{height},{width}].")
        return self.detector.info.layout.patches(self.encoder, images)

    @classmethod
    def load(cls, model: ModelLike, path: str | os.PathLike[str], progress: Progress | None = None) -> ImageDetector:
        """The detector is refused by any encoder but its own."""
        detector = Detector.load(path)
        encoder = as_encoder(model, progress=progress)
        if not encoder.has_fingerprint(detector.info.encoder):
            raise InputError(
                f"{path} was fitted on another encoder. Give the MODEL that it was fitted with, or fit a new one."
            )
        return cls(encoder, detector.to(encoder.mean.device)).eval()


def spec_under(layout: Layout, encoder: Encoder) -> EncoderSpec:
    """The encoder's spec, for whole images that are decoded large enough for the layout."""
    return encoder.spec.model_copy(
        update={"stored_side": layout.stored_side, "frame": "whole", "interpolation": "bicubic"}
    )
