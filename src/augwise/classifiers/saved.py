"""A fitted classifier as a module on embeddings, and as a file.

The file is shipped, so it holds weights and summaries, and no image's own embedding, pixels or name.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.classifiers.evidence import Evidence, EvidenceInfo
from augwise.classifiers.link import Link
from augwise.classifiers.metric import centred
from augwise.classifiers.pooling import Pooling
from augwise.classifiers.results import AutomaticShare, Validation
from augwise.classifiers.targets import Target, stored_target, thresholds_for
from augwise.data.pixels import PixelRange
from augwise.data.reading import Reading
from augwise.drift.clusters import clusters_of
from augwise.drift.detection import detect_drift
from augwise.drift.reference import Reference, ReferenceInfo
from augwise.drift.results import Drift
from augwise.drift.unfamiliar import FLAGGED_ANYWAY, within
from augwise.embeddings import chunks
from augwise.errors import InputError
from augwise.models.close_up import CloseUp
from augwise.models.registry import EncoderStamp
from augwise.storage.tensors import read_tensors, write_tensors

SUFFIX = ".classifier.safetensors"
_EXAMPLES_PER_CENTRE = 10
_MOST_CENTRES = 64


class ClassifierInfo(Validation, EncoderStamp):
    """What is stored beside the weights. Every figure is of the answers under these thresholds."""

    classes: list[str]
    link: Link | None = None  # of a number or a grade, whose one class is called "value"
    # By class: the probability from which an image is given it.
    thresholds: dict[str, float] = Field(default_factory=dict)
    min_accuracy: float | None = None  # that the answers which are not marked as unsure must have
    automatic: AutomaticShare | None = None  # the answers that have it
    pooling: Pooling | None = None  # how it answers for a group, if it was fitted on images that have them
    model: str | None = None  # the name of the encoder's network
    value_range: PixelRange | None = None
    reading: Reading | None = None
    labels: int  # that it has learnt from: how firmly an update holds on to its weights

    @property
    def target(self) -> Target:
        return stored_target(self.task, self.link)

    @property
    def figures(self) -> Validation:
        return Validation(**{name: getattr(self, name) for name in Validation.model_fields})


class Answers(NamedTuple):
    """All that a classifier says of each image."""

    probabilities: Tensor  # [image, class]
    label: Tensor  # class numbers [image], booleans [image, finding], or values [image]
    confidence: Tensor  # [image]: the probability that the label is wholly right
    unfamiliar: Tensor  # [image]: it is unlike those that were fitted on
    unsure: Tensor | None  # [image]: it is left to a person. None unless an accuracy was asked for


class Classifier(nn.Module):
    """Embeddings [N,dim] to probabilities [N,class]. Its answers are plain torch, and can be traced."""

    weight: Tensor  # [feature, class]
    bias: Tensor
    mean: Tensor | None  # without one, embeddings are taken as they come
    thresholds: Tensor | None  # [class]
    spread: Tensor | None  # [axis, feature]: the directions in which the fitted images varied, for an update
    holds_examples: ClassVar[bool] = False  # images' own embeddings, which are never saved again

    def __init__(
        self,
        info: ClassifierInfo,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor | None = None,
        *,
        reference: Reference | None = None,
        spread: Tensor | None = None,
        evidence: Evidence | None = None,
        close_up: CloseUp | None = None,
    ) -> None:
        super().__init__()
        self.info = info
        self.target = info.target
        self.reference = reference  # the fitted images, in summaries
        self.evidence = evidence  # what its figures follow from, under any thresholds
        self.close_up = close_up  # what finds the part of an image that is embedded
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)
        self.register_buffer("thresholds", thresholds_for(info.classes, info.thresholds), persistent=False)

    def with_info(self, info: ClassifierInfo) -> Classifier:
        """The same weights under other rules, as a new file would hold them."""
        return Classifier(
            info,
            self.weight,
            self.bias,
            self.mean,
            reference=self.reference,
            spread=self.spread,
            evidence=self.evidence,
            close_up=self.close_up,
        )

    def logits(self, embeddings: Tensor) -> Tensor:
        return self.unit(embeddings) @ self.weight + self.bias

    def unit(self, embeddings: Tensor) -> Tensor:
        length = self.info.link.length if self.info.link else None
        return embeddings if self.mean is None else centred(embeddings, self.mean, length)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.target.probabilities(self.logits(embeddings))

    def decide(self, probabilities: Tensor) -> Tensor:
        """The labels under its thresholds."""
        return self.target.decide(probabilities, self.thresholds)

    def unfamiliar(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        """Booleans [N], from the embeddings and the `pixel_statistics`."""
        if self.reference is None:
            return torch.zeros_like(embeddings[:, 0], dtype=torch.bool)
        return self.reference.unfamiliar(embeddings, statistics)

    def answers(self, probabilities: Tensor, unfamiliar: Tensor) -> Answers:
        """Under its thresholds and its least accuracy. What it cannot vouch for is unsure."""
        label = self.decide(probabilities)
        confidence = self.target.confidence(probabilities, label)
        unsure = None
        if self.info.min_accuracy is not None:
            automatic = self.info.automatic
            least = automatic.confidence if automatic and automatic.share > 0 else math.inf
            unsure = (confidence < least) | unfamiliar
        return Answers(probabilities, label, confidence, unfamiliar, unsure)

    def drift(self, embeddings: Tensor, statistics: Tensor, groups: np.ndarray | None = None) -> Drift:
        """Whether these images differ from those that it was fitted on. It must be on the CPU, as they are."""
        if self.reference is None:
            return Drift.unchecked()
        reference = self.reference
        if self.info.thresholds and self.info.changes:  # the likeliest class may have withstood what these do not
            reference = reference.withstanding_only(
                [name for name, each in self.info.changes.items() if each.withstood]
            )
        kinds, _ = self.target.kinds(self.probabilities(embeddings), self.info.classes)
        return detect_drift(reference, embeddings, statistics, kinds, groups)

    def probabilities(self, embeddings: Tensor) -> Tensor:
        """As `forward`, for more rows than memory may hold."""
        found = chunks.empty(len(embeddings), len(self.info.classes))
        for chunk, part in zip(found.split(chunks.ROWS), embeddings.split(chunks.ROWS), strict=True):
            chunk.copy_(self(part))
        return found

    def for_shipping(self) -> Classifier:
        """A copy on the CPU that holds no image's own embedding."""
        return copy.deepcopy(self).cpu()

    def save(self, path: Path) -> None:
        tensors = self.state_dict() | (self.close_up.stored_tensors() if self.close_up else {})
        # Further down a None is kept, since a field that is missing there has an older file's meaning.
        stored = {name: value for name, value in self.info.model_dump(mode="json").items() if value is not None}
        stored["temperature"] = 1.0  # it is in the weights, but programs that read the file divide by it
        if self.reference is not None:
            stored["reference"] = self.reference.info.model_dump(mode="json")
        if self.evidence is not None:
            about, parts = self.evidence.stored()
            stored["evidence"] = about.model_dump(mode="json")
            tensors |= parts
        write_tensors(path, "classifier", tensors, stored)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Classifier:
        path = Path(path).expanduser()
        if path.suffix != ".safetensors" or not path.is_file():
            beside = path.with_name(path.stem + SUFFIX)
            problem = "is no classifier" if path.is_file() else "is no file"
            remedy = beside if beside.is_file() else f"the {SUFFIX} that augwise predict wrote"
            raise InputError(f"{path} {problem}. Give {remedy}.")
        tensors, stored = read_tensors(path, "classifier")
        try:
            return _restored(*_migrated(tensors, stored))
        except (ValidationError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on the labels.") from None


def _restored(tensors: dict[str, Tensor], stored: dict[str, Any]) -> Classifier:
    info = ClassifierInfo.model_validate(stored)
    if "examples" in tensors:
        return _ClassifierWithExamples(info, tensors, stored["least_similarity"])
    reference = evidence = None
    if "reference" in stored:
        reference = Reference(ReferenceInfo.model_validate(stored["reference"]), within(tensors, "reference"))
    if "evidence" in stored:
        evidence = Evidence.restored(EvidenceInfo.model_validate(stored["evidence"]), within(tensors, "evidence"))
    return Classifier(
        info,
        tensors["weight"],
        tensors["bias"],
        tensors.get("mean"),
        reference=reference,
        spread=tensors.get("spread"),
        evidence=evidence,
        close_up=CloseUp.taken_from(tensors, info.close_up),
    )


def _migrated(tensors: dict[str, Tensor], stored: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Format versions 1 to 3 in the terms of version 4, which this leaves as it is."""
    temperature = stored.get("temperature", 1.0)
    tensors = tensors | {name: tensors[name] / temperature for name in ("weight", "bias")}
    stored = {name: value for name, value in stored.items() if value is not None}
    if "expected" not in stored and "cross_validation" in stored:  # all that version 1 knew
        stored["expected"] = stored["cross_validation"]["accuracy"]["linear"] | {"recall": {}}
    stored.setdefault("labels", sum(stored.get("expected", {}).get("labels", {}).values()))
    if "sites" in stored and "evidence" not in stored:  # version 3 had the groups' names, which may be patients'
        scores = enumerate(stored["sites"]["accuracy"].values(), start=1)
        stored["sites"]["accuracy"] = {f"group {number}": each for number, each in scores}
    return tensors, stored


class _ClassifierWithExamples(Classifier):
    """Of format version 2, in which an image is unfamiliar if it is like none of the labelled ones."""

    examples: Tensor  # [example, feature], centred and of length 1
    holds_examples = True

    def __init__(self, info: ClassifierInfo, tensors: Mapping[str, Tensor], least_similarity: float) -> None:
        super().__init__(info, tensors["weight"], tensors["bias"], tensors["mean"])
        self.register_buffer("examples", tensors["examples"], persistent=False)
        self.least_similarity = least_similarity

    def unfamiliar(self, embeddings: Tensor, statistics: Tensor) -> Tensor:
        return (self.unit(embeddings) @ self.examples.T).amax(dim=1) < self.least_similarity

    def for_shipping(self) -> Classifier:
        """The centres of the examples' clusters take their place, and the limit of likeness is set anew."""
        shipped = copy.deepcopy(self).cpu()
        examples = shipped.examples
        clusters = clusters_of(examples, min(_MOST_CENTRES, len(examples) // _EXAMPLES_PER_CENTRE))
        centres = clusters @ examples
        # A new image had no part in the centres, so each example is taken out of its own.
        without_itself = centres[clusters.argmax(dim=0)] - clusters.amax(dim=0)[:, None] * examples
        cosines = (normalize(without_itself) * examples).sum(dim=1)
        shipped.least_similarity = float(cosines.quantile(FLAGGED_ANYWAY, interpolation="lower"))
        shipped.examples = normalize(centres)
        return shipped
