"""A fitted segmenter as a file, and joined to its encoder."""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from augwise.data.pixels import PixelRange
from augwise.data.reading import Reading
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.statistics import pixel_statistics
from augwise.drift.unfamiliar import within
from augwise.embeddings.patches import spec_under
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.patches import Layout
from augwise.models.registry import ModelLike, encoder_of_file
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.segmentation.counting import Counting
from augwise.segmentation.features import Features
from augwise.segmentation.head import Head
from augwise.segmentation.masks import Legend
from augwise.segmentation.scores import Scores
from augwise.storage.tensors import read_tensors, write_tensors

SUFFIX = ".segmenter.safetensors"


class SegmenterInfo(BaseModel):
    """What is stored beside the tensors."""

    encoder: str  # a fingerprint
    layout: Layout
    value_range: PixelRange | None
    reading: Reading
    legend: Legend
    counting: Counting
    marked_images: int
    expected: Scores | None  # on marked images that were left out. None if too few could be.
    reference: ReferenceInfo | None = None  # until the whole folder has been seen


class Segmenter(nn.Module):
    """It holds weights and means, and nothing of any one image."""

    def __init__(self, info: SegmenterInfo, head: Head, reference: Reference | None = None) -> None:
        super().__init__()
        self.info = info
        self.head = head
        self.reference = reference

    def with_reference(self, reference: Reference) -> Segmenter:
        return Segmenter(self.info.model_copy(update={"reference": reference.info}), self.head, reference)

    def save(self, path: Path) -> None:
        write_tensors(path, "segmenter", self.state_dict(), self.info.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Segmenter:
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"{path} is no file. Give the {SUFFIX} that augwise segment wrote.")
        tensors, header = read_tensors(path, "segmenter")
        try:
            info = SegmenterInfo.model_validate(header)
            reference = Reference(ReferenceInfo.model_validate(info.reference), within(tensors, "reference"))
            return cls(info, Head(**within(tensors, "head")), reference)
        except (ValidationError, TypeError, KeyError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on its masks.") from None


class ImageSegmenter(nn.Module):
    """A module from images to each pixel's probabilities, of which `segment` takes the highest.

    Get one from `augwise.load(MODEL, classifier=SEGMENTER)`. It takes floats 0..1 [N,C,*shape], and returns
    [N,class,*shape].

    Attributes
    ----------
    shape : (int, int)
        The height and width to resize the whole of each image to.
    classes : list of str
        The names of the classes, in their order.
    spec : EncoderSpec
        How images are prepared: `channels` and `value_range`.
    encoder : Encoder
        The module that gives the patches.
    """

    def __init__(self, encoder: Encoder, segmenter: Segmenter) -> None:
        super().__init__()
        self.encoder = encoder
        self.segmenter = segmenter
        self.shape = segmenter.info.layout.shape
        self.classes = segmenter.info.legend.names

    @property
    def spec(self) -> EncoderSpec:
        info = self.segmenter.info
        return spec_under(info.layout, self.encoder).of_classifier(info.value_range, info.reading)

    def forward(self, images: Tensor) -> Tensor:
        return self.segmenter.head(self._features(images))

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """From one pass: the `probabilities` [N,class,*shape], and whether each image is `unfamiliar` [N]."""
        features = self._features(images)
        assert self.segmenter.reference is not None
        unfamiliar = self.segmenter.reference.unfamiliar(features.embedding, pixel_statistics(images))
        return {"probabilities": self.segmenter.head(features), "unfamiliar": unfamiliar}

    def _features(self, images: Tensor) -> Features:
        if tuple(images.shape[2:]) != self.shape:
            height, width = self.shape
            raise InputError(f"Got images of shape {list(images.shape)}. Resize them to [N,C,{height},{width}].")
        return Features.of(self.encoder, self.segmenter.info.layout, images)

    @classmethod
    def load(cls, model: ModelLike, path: str | os.PathLike[str], progress: Progress | None = None) -> ImageSegmenter:
        """The segmenter is refused by any encoder but its own."""
        segmenter = Segmenter.load(path)
        encoder = encoder_of_file(model, segmenter.info.encoder, path, progress)
        return cls(encoder, segmenter.to(encoder.mean.device)).eval()
