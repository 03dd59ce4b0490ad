"""What goes into an ONNX file: a module from prepared images to named outputs, and what is reported of it."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from augwise.anomaly.detector import DetectorInfo, ImageDetector
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.saved import ClassifierInfo
from augwise.data.pixels import PixelRange, Pixels
from augwise.models.encoder import Encoder
from augwise.models.framing import render_whole
from augwise.models.patches import Layout
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.result import Result

# The order of a classifier's outputs, which programs may take by their places.
_OUTPUTS_FOR_PIXELS = ("probabilities", "label", "unfamiliar", "unsure", "embeddings")
_OUTPUTS_FOR_FLOATS = ("probabilities", "embeddings", "unfamiliar", "label", "unsure")
_DETECTOR_CLASSES = ("good", "anomaly")


class Int8(BaseModel):
    """How the quantised file compares with the float file."""

    layers: float  # the share of them that is quantised
    calibration_images: int
    images: int  # that were left out of the calibration
    agreement: float  # the share of those that get the same label from both
    speedup: float  # on this machine
    size: float  # as a share of the float file's
    gained: bool  # it is clearly faster or clearly smaller


class ExportResult(Result):
    out: str
    format: str
    input_shape: tuple[int, int, int]  # of an image as the encoder sees it
    dim: int
    value_range: PixelRange | None
    classes: list[str] | None = None
    bytes: int
    # The rest are of an ONNX file.
    input: str | None = None  # pixels or floats
    dtype: str | None = None
    channels: int | None = None
    channel_order: str | None = None
    outputs: list[str] | None = None
    milliseconds: float | None = None  # for one image, on this machine
    int8: Int8 | None = None
    weights: str | None = None  # the second file of a model above 2 GB
    card: str | None = None
    test_vectors: str | None = None


class NamedOutputs(nn.Module):
    """The entries `names` of what `model.outputs` returns."""

    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs: Callable[[Tensor], Any] = self.model.outputs  # type: ignore[assignment]
        found = outputs(images)
        return tuple(found[name] for name in self.names)


class _FramingEncoder(nn.Module):
    """From whole images to the embeddings of their close-ups."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self.encoder.framed(images))


class _LabellingDetector(nn.Module):
    """Its flag is a `label`, so that a program reads a detector's file as it does a classifier's."""

    def __init__(self, detector: ImageDetector) -> None:
        super().__init__()
        self.detector = detector

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        found = self.detector.outputs(images)
        return found | {"label": found["flagged"].long()}


@dataclass(frozen=True)
class Shipped:
    module: nn.Module  # from floats 0..1 [N,C,size,size]
    outputs: tuple[str, ...]
    encoder: Encoder
    spec: EncoderSpec
    info: ClassifierInfo | DetectorInfo | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def layout(self) -> Layout | None:
        """If the module reads the patches of a whole image."""
        if isinstance(self.info, DetectorInfo):
            return self.info.layout
        return self.encoder.close_up.layout if self.encoder.close_up else None

    @property
    def sizes(self) -> tuple[int, int]:
        """The height and width of what the module takes."""
        return self.layout.shape if self.layout else (self.spec.size, self.spec.size)

    def views(self, pixels: Pixels) -> Tensor:
        """What the module takes, as the verb that fitted it makes that."""
        if self.layout:
            return render_whole(pixels, self.sizes)
        return self.spec.framing.render(pixels, self.spec.size)

    @property
    def classes(self) -> list[str] | None:
        return json.loads(self.metadata["classes"]) if self.metadata else None

    @classmethod
    def of_encoder(cls, encoder: Encoder) -> Shipped:
        encoder = encoder.variant().cpu()  # a copy, so that the caller's own module keeps its mode and its device
        module = _FramingEncoder(encoder).eval() if encoder.close_up else encoder
        return cls(module, ("embeddings",), encoder, encoder.spec)

    @classmethod
    def of_classifier(cls, model: ImageClassifier, takes_floats: bool, progress: Progress) -> Shipped:
        if model.classifier.holds_examples:
            progress.notice(
                "old-classifier",
                "This classifier is of an older format, which holds the embeddings of its labelled images. The export "
                "holds only their clusters, so its 'unfamiliar' may differ from predict's. Fit it again to mend that.",
            )
        model = model.for_shipping()
        info = model.info
        with torch.no_grad():
            given = model.outputs(torch.zeros(1, model.spec.channels, model.spec.size, model.spec.size))
        outputs = tuple(
            name for name in (_OUTPUTS_FOR_FLOATS if takes_floats else _OUTPUTS_FOR_PIXELS) if name in given
        )
        metadata = {"classes": json.dumps(info.classes), "task": info.task, "thresholds": json.dumps(info.thresholds)}
        return cls(NamedOutputs(model, outputs).eval(), outputs, model.encoder, model.spec, info, metadata)

    @classmethod
    def of_detector(cls, model: ImageDetector) -> Shipped:
        model = copy.deepcopy(model).cpu().eval()
        outputs = ("score", "label", "map", "unfamiliar")
        metadata = {
            "classes": json.dumps(_DETECTOR_CLASSES),
            "task": "anomaly",
            "thresholds": json.dumps({_DETECTOR_CLASSES[1]: model.threshold}),
        }
        module = NamedOutputs(_LabellingDetector(model), outputs).eval()
        return cls(module, outputs, model.encoder, model.spec, model.detector.info, metadata)

    def computed(self, images: Tensor) -> dict[str, Tensor]:
        found = self.module(images)
        return dict(zip(self.outputs, found if isinstance(found, tuple) else [found], strict=True))
