"""A fitted classifier as a module and as a file, and joined to its encoder."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.data.pixels import PixelRange
from augwise.errors import InputError
from augwise.evaluation.knn import nearest
from augwise.evaluation.multilabel import strata
from augwise.models.encoder import Encoder
from augwise.models.registry import Heads, ModelLike, as_encoder
from augwise.models.spec import EncoderSpec, Frame
from augwise.prediction.expectation import probabilities_of
from augwise.prediction.fitting import Fit
from augwise.prediction.probe import Examples
from augwise.prediction.results import Validation
from augwise.progress import Progress
from augwise.storage.tensors import read_tensors, write_tensors

# This share of ordinary images is flagged as unfamiliar.
_FLAGGED_ANYWAY, _MOST_EXAMPLES = 0.02, 3000


class Card(Validation):
    """What is stored beside the weights. The defaults are what a file of format version 1 meant."""

    classes: list[str]
    temperature: float
    # An image is unfamiliar if its cosine with each of the examples is below this.
    least_similarity: float | None = None
    encoder: str  # a fingerprint
    heads: tuple[str, ...] | None = None
    size: int | None = None
    frame: Frame | None = None
    value_range: PixelRange | None = None


class Classifier(nn.Module):
    """Embeddings [N,dim] to probabilities [N,class]. One of format version 1 has no `mean` and no `examples`."""

    weight: Tensor  # [feature, class]
    bias: Tensor
    mean: Tensor | None
    examples: Tensor | None  # [example, feature]: labelled images, centred and of unit length

    def __init__(
        self, card: Card, weight: Tensor, bias: Tensor, mean: Tensor | None = None, examples: Tensor | None = None
    ) -> None:
        super().__init__()
        self.card = card
        for name, tensor in {"weight": weight, "bias": bias, "mean": mean, "examples": examples}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def of(cls, fit: Fit, encoder: Encoder, value_range: PixelRange | None) -> Classifier:
        examples, least_similarity = _familiar(fit.examples, fit.unlabelled)
        card = Card(
            **dict(fit.validation()),
            classes=fit.classes,
            temperature=fit.temperature,
            least_similarity=least_similarity,
            encoder=encoder.fingerprint(),
            heads=encoder.spec.heads,
            size=encoder.spec.size,
            frame=encoder.spec.frame,
            value_range=value_range,
        )
        return cls(card, fit.probe.weight, fit.probe.bias, fit.examples.space.mean, examples)

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = (self._prepared(embeddings) @ self.weight + self.bias) / self.card.temperature
        return probabilities_of(logits, self.card.task == "multilabel")

    def unfamiliar(self, embeddings: Tensor) -> Tensor:
        """[N]: the image is unlike all the labelled ones."""
        if self.examples is None or self.card.least_similarity is None:
            return embeddings.new_zeros(len(embeddings), dtype=torch.bool)
        return (self._prepared(embeddings) @ self.examples.T).amax(dim=1) < self.card.least_similarity

    def _prepared(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.mean is None else normalize(embeddings - self.mean)

    def save(self, path: Path) -> None:
        write_tensors(path, "classifier", self.state_dict(), self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Classifier:
        if not (path := Path(path).expanduser()).is_file():
            raise InputError(f"{path} is no file. Give the .classifier.safetensors that augwise predict wrote.")
        tensors, info = read_tensors(path, "classifier")
        try:
            return cls(Card.model_validate(info), **tensors)
        except (ValidationError, TypeError):
            raise InputError(f"{path} is damaged. Restore it from a copy, or fit a new one on the labels.") from None


class ImageClassifier(nn.Module):
    """A module from images to the probabilities that `predict` gives them.

    Get one from `augwise.load(MODEL, classifier=FILE)`. It takes floats 0..1 [N,C,size,size] and returns [N,class].

    Attributes
    ----------
    classes : list of str
        The class of each column.
    multilabel : bool
        Each column is a finding with a probability of its own, so a row need not sum to 1.
    spec : EncoderSpec
        How images are prepared: `size`, `channels`, `frame`, `interpolation` and `value_range`.
    encoder : Encoder
        The module from images to embeddings.

    Examples
    --------
    >>> result = augwise.predict("runs/first", "images/", "predictions.csv", fit="labels.csv", overwrite=True)
    >>> model = augwise.load("runs/first", classifier=result.classifier)
    >>> images = torch.rand(4, 3, model.spec.size, model.spec.size)
    >>> names = [model.classes[place] for place in model(images).argmax(dim=1)]
    >>> flags = model.unfamiliar(images)
    """

    def __init__(self, encoder: Encoder, classifier: Classifier) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, classifier
        self.classes, self.multilabel = classifier.card.classes, classifier.card.task == "multilabel"

    @property
    def spec(self) -> EncoderSpec:
        value_range = self.classifier.card.value_range or self.encoder.spec.value_range
        return self.encoder.spec.model_copy(update={"value_range": value_range})

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.encoder(images))

    def unfamiliar(self, images: Tensor) -> Tensor:
        """Booleans [N]: the image is unlike all the labelled ones, so its probabilities deserve no trust."""
        return self.classifier.unfamiliar(self.encoder(images))

    @classmethod
    def load(
        cls,
        model: ModelLike,
        path: str | os.PathLike[str],
        heads: Heads,
        size: int | None,
        frame: str | None,
        progress: Progress | None = None,
    ) -> ImageClassifier:
        """The classifier brings its own heads, size and frame, and is refused by any encoder but its own."""
        classifier = Classifier.load(path)
        card = classifier.card
        encoder = as_encoder(model, heads, size or card.size, frame or card.frame, progress=progress)
        if heads is None and card.heads is not None and set(card.heads) < set(encoder.spec.heads):
            encoder = encoder.variant(card.heads or "none")
        if classifier.mean is None:
            encoder = encoder.as_released()
        if card.encoder != (_released_fingerprint(encoder) if classifier.mean is None else encoder.fingerprint()):
            raise InputError(
                f"{path} was fitted on another encoder, or on images prepared in another way. Give the MODEL, --heads, "
                "--size and --frame that it was fitted with, or fit a new one on the labels."
            )
        return cls(encoder, classifier.to(encoder.mean.device)).eval()


class AllOutputs(nn.Module):
    """What an ONNX file gives, from one pass through the encoder."""

    names = ("probabilities", "embeddings", "unfamiliar")

    def __init__(self, encoder: Encoder, classifier: Classifier) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embeddings = self.encoder(images)
        return self.classifier(embeddings), embeddings, self.classifier.unfamiliar(embeddings)


def _familiar(examples: Examples, unlabelled: Tensor) -> tuple[Tensor, float]:
    """Labelled images of every class, and how near to one of them nearly every other image is."""
    codes = (strata(examples.targets) if examples.multilabel else examples.targets).numpy()
    by_class = np.lexsort((np.random.RandomState(0).permutation(len(codes)), codes))
    turns = np.arange(len(codes)) - codes[by_class].searchsorted(codes[by_class])
    rows = by_class[turns.argsort(kind="stable")[:_MOST_EXAMPLES]]
    unit, groups = (
        examples.unit[rows],
        torch.from_numpy(rows if examples.group_ids is None else examples.group_ids[rows]),
    )
    cosines = [(unit @ unit.T).masked_fill_(groups[:, None] == groups, -1).amax(dim=1)]
    # Suggested images lie far apart on purpose, so alone they set too lax a limit. But an unlabelled image may be of
    # a labelled one's group, and so nearer than a new one would be.
    if examples.group_ids is None and len(unlabelled) * _FLAGGED_ANYWAY >= 1:
        cosines.append(nearest(unlabelled, unit, 1)[0])
    return unit, max(float(each.quantile(_FLAGGED_ANYWAY, interpolation="lower")) for each in cosines) - 1e-4


def _released_fingerprint(encoder: Encoder) -> str:
    digest = hashlib.sha256(f"{encoder.spec.size} {encoder.spec.crop_fraction}".encode())
    for _, tensor in sorted(encoder.state_dict().items()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
