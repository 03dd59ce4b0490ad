"""What goes into an ONNX file: a module from prepared images to named outputs, and what is reported of it."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from augwise.anomaly.detector import DetectorInfo, ImageDetector
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.saved import ClassifierInfo
from augwise.data.pixels import PixelRange, Pixels
from augwise.exporting import masks
from augwise.models.encoder import Encoder
from augwise.models.framing import render_whole
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.result import Result
from augwise.segmentation.segmenter import ImageSegmenter, SegmenterInfo

# The order of a classifier's outputs, which programs may take by their places.
_OUTPUTS_FOR_PIXELS = ("value", "low", "high", "probabilities", "label", "unfamiliar", "unsure", "embeddings")
_OUTPUTS_FOR_FLOATS = ("value", "low", "high", "probabilities", "embeddings", "unfamiliar", "label", "unsure")


class Int8(BaseModel):
    """How the quantised file compares with the float file."""

    layers: float  # the share of them that is quantised
    calibration_images: int
    images: int  # that were left out of the calibration
    agreement: float  # the share of those that get the same label from both, or nearly the same value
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


class _NamedOutputs(nn.Module):
    """The entries `names` of what a function of `model` returns, as the tuple that tracing needs."""

    def __init__(
        self, model: nn.Module, outputs: Callable[[Any, Tensor], dict[str, Tensor]], names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model = model
        self.outputs = outputs
        self.names = names
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        found = self.outputs(self.model, images)
        return tuple(found[name] for name in self.names)


def _embeddings(encoder: Encoder, images: Tensor) -> dict[str, Tensor]:
    return {"embeddings": encoder(encoder.framed(images))}


def _labelled_scores(detector: ImageDetector, images: Tensor) -> dict[str, Tensor]:
    """Its flag is a `label`, so that a program reads a detector's file as it does a classifier's."""
    found = detector.outputs(images)
    return found | {"label": found["flagged"].long()}


@dataclass(frozen=True)
class Shipped:
    """It decides nothing itself: every output is one of the module that `augwise.load` gives."""

    module: _NamedOutputs  # from floats 0..1 [N,C,*sizes]
    sizes: tuple[int, int]
    views: Callable[[Pixels], Tensor]  # what the module takes, as the verb that fitted it makes that
    dim: int
    spec: EncoderSpec
    info: ClassifierInfo | DetectorInfo | SegmenterInfo | None = None
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def outputs(self) -> Sequence[str]:
        """Of the finished file."""
        return masks.OUTPUTS if isinstance(self.info, SegmenterInfo) else self.module.names

    @property
    def classes(self) -> list[str] | None:
        return json.loads(self.metadata["classes"]) if self.metadata else None

    @classmethod
    def of_encoder(cls, encoder: Encoder) -> Shipped:
        encoder = encoder.variant().cpu()  # a copy, so that the caller's own module keeps its mode and its device
        module = _NamedOutputs(encoder, _embeddings, ["embeddings"])
        return cls(module, encoder.input_shape, encoder.render, encoder.dim, encoder.spec)

    @classmethod
    def of_classifier(cls, model: ImageClassifier, takes_floats: bool, progress: Progress) -> Shipped:
        if model.classifier.holds_examples:
            progress.notice(
                "old-classifier",
                "This classifier is of an older format, which holds the embeddings of its labelled images. The export "
                "holds only their clusters, so its 'unfamiliar' may differ from predict's. Fit it again to mend that.",
            )
        model = model.for_shipping()
        info, encoder = model.info, model.encoder
        with torch.no_grad():
            given = model.outputs(torch.zeros(1, model.spec.channels, *encoder.input_shape))
        order = _OUTPUTS_FOR_FLOATS if takes_floats else _OUTPUTS_FOR_PIXELS
        module = _NamedOutputs(model, ImageClassifier.outputs, [name for name in order if name in given])
        metadata = _metadata(info.classes, info.task, info.thresholds)
        if scale := info.link and info.link.scale:
            metadata |= {"classes": json.dumps(list(scale.grades or ())), "unit": scale.unit}
        return cls(module, encoder.input_shape, encoder.render, encoder.dim, model.spec, info, metadata)

    @classmethod
    def of_detector(cls, model: ImageDetector) -> Shipped:
        model = copy.deepcopy(model).cpu()
        module = _NamedOutputs(model, _labelled_scores, ["score", "label", "map", "unfamiliar"])
        metadata = _metadata(["good", "anomaly"], "anomaly", {"anomaly": model.threshold})
        views = partial(render_whole, shape=model.shape)
        return cls(module, model.shape, views, model.encoder.dim, model.spec, model.detector.info, metadata)

    @classmethod
    def of_segmenter(cls, model: ImageSegmenter) -> Shipped:
        model = copy.deepcopy(model).cpu()
        info = model.segmenter.info
        module = _NamedOutputs(model, ImageSegmenter.outputs, ["probabilities", "unfamiliar"])
        metadata = _metadata(model.classes, "segmentation", {}) | {"values": json.dumps(info.legend.values)}
        views = partial(render_whole, shape=model.shape)
        return cls(module, model.shape, views, model.encoder.dim, model.spec, info, metadata)


def _metadata(classes: list[str], task: str, thresholds: dict[str, float]) -> dict[str, str]:
    return {"classes": json.dumps(classes), "task": task, "thresholds": json.dumps(thresholds)}
