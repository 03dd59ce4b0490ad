"""What rebuilds an encoder, and turns a file into its input. It is stored with the weights."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from augwise.data.imageset import ImageSet
from augwise.data.pixels import PixelRange
from augwise.data.reading import Conversion, OtherDepth, Reading
from augwise.data.region import Region
from augwise.models.framing import ONE_SQUARE, Framing, Squares

Frame = Literal["whole", "center"]
FrameOption = Literal["whole", "center", "close-up"]
CLOSE_UP = "close-up"  # as a --frame
HF = "hf:"  # begins the name of a backbone that transformers saved
FOLDER = "local-dir:"  # and that of one from a folder, as timm spells it
# The hub's cache keeps OWNER/NAME in such a folder.
_CACHED_FOLDER = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots")
_HASH = "<u4"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class EncoderSpec(BaseModel):
    """The defaults are what a file of format version 1 meant."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str
    # Whatever else the backbone needs to rebuild its network offline.
    architecture: dict[str, Any] = {}
    small_stem: bool = False
    # For looc++: the spaces that have their own copy of the last stage, whose features follow the backbone's.
    heads: tuple[str, ...] = ()
    channels: int
    size: int
    # A file is shrunk to this short side when it is decoded.
    stored_side: int
    # The whole image is squashed to `size`, or else it is cropped as the next two say, in timm's sense.
    frame: Frame = "center"
    crop_fraction: float = 1.0
    crop_mode: Literal["center", "squash"] = "center"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    # Of a classifier of long images: the whole image fills this many squares of `size`, which are pooled.
    squares: Squares = ONE_SQUARE
    # The raw values that become 0 and 1; None for 8-bit images.
    value_range: PixelRange | None = None
    # How the files that it was fitted on were read; None for a published model, and before format version 3.
    reading: Reading | None = None
    # The range and the reading are a classifier's, so they alone decide how a file is read.
    settled: bool = False
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The weights were pretrained, so training leaves their BatchNorm statistics alone: new ones lose several points.
    fixed_statistics: bool = False
    # Of the random weights that training started from, or would have.
    seed: int = 0
    # In hexadecimal, a short hash of each image whose label the weights have learnt. An export leaves it out.
    learnt: str = ""
    # By that hash: the wrong answer that they would have been taught, had the image not been labelled. Likewise.
    foregone: dict[str, tuple[str, ...]] = {}

    @model_validator(mode="before")
    @classmethod
    def _of_version_3(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in stored.items() if key != "whole_jpegs"}

    @property
    def framing(self) -> Framing:
        if self.frame == "whole":
            return Framing(1.0, True, self.interpolation, self.squares)
        return Framing(self.crop_fraction, self.crop_mode == "squash", self.interpolation)

    @property
    def conversion(self) -> Conversion:
        if not self.settled:
            return Conversion(self.channels, self.value_range, self.reading, whole_jpegs=True)
        guesses = self.reading is None or self.reading.guesses_white
        return Conversion(self.channels, self.value_range, self.reading, white="guessed" if guesses else "fixed")

    @property
    def ignore(self) -> Region | None:
        """The part of every image that is blanked before it is resized."""
        return self.reading.ignore if self.reading else None

    @property
    def public_name(self) -> str:
        """The backbone's name. A folder's name may be private, so its architecture stands for it."""
        return self.without_paths().backbone

    def without_paths(self) -> EncoderSpec:
        """For a file that may leave this machine."""
        architecture: dict[str, Any] = {
            key: EncoderSpec.model_validate(value).without_paths().model_dump(mode="json") if is_spec(value) else value
            for key, value in self.architecture.items()
            if key != "_name_or_path"  # where transformers loaded it from
        }
        backbone = self.backbone
        in_cache = _CACHED_FOLDER.search(backbone)
        if backbone.startswith(FOLDER) and "name" in architecture:  # without it, only the folder can build it
            backbone = f"hf-hub:{in_cache[1]}/{in_cache[2]}" if in_cache else f"{FOLDER}{architecture['name']}"
        elif backbone.startswith(HF) and PurePath(backbone.removeprefix(HF)).is_absolute():
            backbone = HF + (f"{in_cache[1]}/{in_cache[2]}" if in_cache else FOLDER + str(architecture["model_type"]))
        return self.model_copy(update={"backbone": backbone, "architecture": architecture})

    def fitted_on(self, images: ImageSet) -> EncoderSpec:
        """The spec to store with weights that were trained on these images."""
        return self.model_copy(
            update={"value_range": images.conversion.value_range, "reading": images.reading, "settled": False}
        )

    def having_learnt(self, images: ImageSet, rows: np.ndarray, foregone: Mapping[int, Sequence[str]]) -> EncoderSpec:
        """The spec to store with weights that were trained on the labels of these images too."""
        hashes = _hashes(images)
        learnt = np.union1d(self._learnt, hashes[rows]).astype(_HASH).tobytes().hex()
        answers = {f"{hashes[row]:08x}": tuple(answer) for row, answer in foregone.items()}
        return self.model_copy(update={"learnt": learnt, "foregone": self.foregone | answers})

    def foregone_answers(self, images: ImageSet) -> dict[int, Sequence[str]]:
        """By row."""
        hashes = _hashes(images)
        rows = np.flatnonzero(np.isin(hashes, [int(each, 16) for each in self.foregone]))
        return {row: self.foregone[f"{hashes[row]:08x}"] for row in rows.tolist()}

    def learnt_rows(self, images: ImageSet) -> np.ndarray:
        """Those whose labels the weights have learnt, with their groups. A score on them would flatter the model."""
        learnt = np.isin(_hashes(images), self._learnt)
        if learnt.any() and images.group_ids is not None:
            learnt = np.isin(images.group_ids, images.group_ids[learnt])
        return np.flatnonzero(learnt)

    @property
    def _learnt(self) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(self.learnt), _HASH)

    def of_classifier(self, value_range: PixelRange | None, reading: Reading | None) -> EncoderSpec:
        """With the range and the reading that a classifier or a detector on this encoder has stored."""
        value_range = value_range or self.value_range
        if reading is not None:
            reading = reading.model_copy(update={"refuses_other_channels": True})
        elif value_range is not None:  # an older file, whose range is all that tells of its images
            reading = Reading(other_depth=OtherDepth.beside(min(value_range.low), max(value_range.high)))
        return self.model_copy(update={"value_range": value_range, "reading": reading or Reading(), "settled": True})

    @classmethod
    def pretrained(
        cls, size: int, crop_fraction: float, channels: int, mean: Sequence[float], std: Sequence[float], **fields: Any
    ) -> EncoderSpec:
        """From published preprocessing, whose statistics may be for another number of channels."""
        mean, std = (tuple(each) if len(each) == channels else (fmean(each),) * channels for each in (mean, std))
        return cls(
            channels=channels,
            size=size,
            stored_side=round(size / crop_fraction),
            frame="whole",
            crop_fraction=min(1.0, crop_fraction),
            mean=mean,
            std=std,
            fixed_statistics=True,
            **fields,
        )


def _hashes(images: ImageSet) -> np.ndarray:
    return images.digests.astype(_HASH)


def is_spec(value: object) -> bool:
    """Whether an entry of an `architecture` is the spec of an encoder within."""
    return isinstance(value, dict) and {"backbone", "stored_side"} <= value.keys()
