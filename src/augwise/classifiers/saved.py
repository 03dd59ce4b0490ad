"""A fitted classifier as a module on embeddings, and as a file.

The file is shipped, so it holds weights and summaries, and no image's own embedding, pixels or name.
"""

from __future__ import annotations

import math
import os
from pathlib import Path

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.classifiers.results import AutomaticShare, Validation
from augwise.classifiers.targets import probabilities_of
from augwise.classifiers.thresholds import NO_THRESHOLD, decide
from augwise.data.pixels import PixelRange
from augwise.data.reading import Reading
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.unfamiliar import within
from augwise.errors import InputError
from augwise.models.close_up import CloseUp, CloseUpInfo
from augwise.models.spec import Frame
from augwise.storage.tensors import read_tensors, write_tensors

SUFFIX = ".classifier.safetensors"


class ClassifierInfo(Validation):
    """What is stored beside the weights. The defaults are what a file of format version 1 meant."""

    classes: list[str]
    temperature: float = 1.0
    thresholds: dict[str, float] = Field(
        default_factory=dict
    )  # by class: the probability from which an image is given it
    min_accuracy: float | None = None  # that the answers which are not marked as unsure must have
    automatic: AutomaticShare | None = None  # the answers that have it
    encoder: str  # a fingerprint
    heads: tuple[str, ...] | None = None
    size: int | None = None
    frame: Frame | None = None
    close_up: CloseUpInfo | None = None
    value_range: PixelRange | None = None
    reading: Reading | None = None
    reference: ReferenceInfo | None = None
    labels: int | None = None  # that it has learnt from: how firmly an update holds on to its weights
    # Of format version 2: an image is unfamiliar if its cosine with each of the examples is below this.
    least_similarity: float | None = None


class Classifier(nn.Module):
    """Embeddings [N,dim] to probabilities [N,class]. Every method is plain torch, and can be traced."""

    weight: Tensor  # [feature, class]
    bias: Tensor
    mean: Tensor | None  # format version 1 has none, and takes embeddings as they come
    examples: Tensor | None  # [example, feature], of format version 2 alone: labelled images, centred and of length 1
    thresholds: Tensor | None  # [class]
    spread: Tensor | None  # [axis, feature]: the directions in which the fitted images varied, for an update

    def __init__(
        self,
        info: ClassifierInfo,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor | None = None,
        examples: Tensor | None = None,
        reference: Reference | None = None,
        spread: Tensor | None = None,
        close_up: CloseUp | None = None,
    ) -> None:
        super().__init__()
        self.info = info
        self.multilabel = info.task == "multilabel"
        self.reference = reference  # the fitted images, in summaries
        self.close_up = close_up  # what finds the part of an image that is embedded
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("mean", mean)
        self.register_buffer("examples", examples)
        self.register_buffer("spread", spread)
        thresholds = torch.tensor([info.thresholds.get(name, NO_THRESHOLD) for name in info.classes])
        self.register_buffer("thresholds", thresholds if info.thresholds else None, persistent=False)

    def logits(self, embeddings: Tensor) -> Tensor:
        return (self._prepared(embeddings) @ self.weight + self.bias) / self.info.temperature

    def forward(self, embeddings: Tensor) -> Tensor:
        return probabilities_of(self.logits(embeddings), self.multilabel)

    def decide(self, probabilities: Tensor) -> Tensor:
        """The labels under its thresholds: class numbers [N], or with several findings booleans [N,finding]."""
        return decide(probabilities, self.multilabel, self.thresholds)

    def unfamiliar(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        """Booleans [N], from the embeddings and the `pixel_statistics`: the image is unlike those fitted on."""
        if self.reference is not None:
            return self.reference.unfamiliar(embeddings, statistics)
        if self.examples is not None and self.info.least_similarity is not None:
            return (self._prepared(embeddings) @ self.examples.T).amax(dim=1) < self.info.least_similarity
        return torch.zeros_like(embeddings[:, 0], dtype=torch.bool)

    def unsure(self, confidence: Tensor, unfamiliar: Tensor) -> Tensor | None:
        """Booleans [N]: the answer is left to a person. None unless an accuracy was asked for."""
        automatic = self.info.automatic
        if automatic is None:
            return None
        least = automatic.confidence if automatic.share > 0 else math.inf
        return (confidence < least) | unfamiliar

    def _prepared(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.mean is None else normalize(embeddings - self.mean)

    def save(self, path: Path) -> None:
        tensors = self.state_dict() | (self.close_up.stored_tensors() if self.close_up else {})
        write_tensors(path, "classifier", tensors, self.info.model_dump(mode="json", exclude_none=True))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Classifier:
        path = Path(path).expanduser()
        if path.suffix != ".safetensors" or not path.is_file():
            beside = path.with_name(path.stem + SUFFIX)
            problem = "is no classifier" if path.is_file() else "is no file"
            remedy = beside if beside.is_file() else f"the {SUFFIX} that augwise predict wrote"
            raise InputError(f"{path} {problem}. Give {remedy}.")
        tensors, stored = read_tensors(path, "classifier")
        try:
            info = ClassifierInfo.model_validate(stored)
            reference = None if info.reference is None else Reference(info.reference, within(tensors, "reference"))
            optional = {name: tensors.get(name) for name in ("mean", "examples", "spread")}
            close_up = CloseUp.taken_from(tensors, info.close_up)
            return cls(info, tensors["weight"], tensors["bias"], reference=reference, close_up=close_up, **optional)
        except (ValidationError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on the labels.") from None
