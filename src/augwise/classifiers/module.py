"""A saved classifier joined to its encoder."""

from __future__ import annotations

import copy
import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.targets import Number
from augwise.drift.results import Drift
from augwise.drift.statistics import pixel_statistics
from augwise.errors import AugwiseError, InputError
from augwise.models.encoder import Encoder
from augwise.models.registry import Heads, ModelLike, stamped_encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.storage.files import write_bytes
from augwise.storage.scratch import cache_limit, private_folder

_IMAGES_AT_ONCE = 32  # of a batch that is checked for drift, which may be a whole day's images


class ImageClassifier(nn.Module):
    """A module from images to the probabilities that `predict` gives them.

    Get one from `augwise.load(MODEL, classifier=FILE)`. It takes floats 0..1 [N,C,size,size] and returns [N,class].
    If it looks at close-ups, give it whole images of any size, best the files' own. For a number or a grade it returns
    one score that rises with the value, and `predict` and `outputs` give the values.

    Attributes
    ----------
    classes : list of str
        The class of each column.
    multilabel : bool
        Each column is a finding with a probability of its own, so a row need not sum to 1.
    thresholds : dict
        By class, the probability from which `predict` gives an image that label. It is empty unless you set one.
    spec : EncoderSpec
        How images are prepared: `size`, `channels`, `frame`, `interpolation` and `value_range`. If there is a region
        to `ignore`, pass each image through `spec.ignore.blank` before you resize it.
    encoder : Encoder
        The module from images to embeddings.

    Examples
    --------
    >>> result = augwise.predict("runs/first", "images/", "predictions.csv", fit="labels.csv", overwrite=True)
    >>> model = augwise.load("runs/first", classifier=result.classifier)
    >>> images = torch.rand(4, 3, model.spec.size, model.spec.size)
    >>> names = [model.classes[place] for place in model.predict(images)]
    >>> flags = model.unfamiliar(images)
    >>> changed = model.drift(images).detected
    """

    def __init__(self, encoder: Encoder, classifier: Classifier) -> None:
        super().__init__()
        self.encoder = encoder
        self.classifier = classifier
        self.classes = classifier.info.classes
        self.multilabel = classifier.info.task == "multilabel"
        self.thresholds = classifier.info.thresholds

    @property
    def info(self) -> ClassifierInfo:
        return self.classifier.info

    @property
    def spec(self) -> EncoderSpec:
        return self.encoder.spec.of_classifier(self.classifier.info.value_range, self.classifier.info.reading)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.encoder(self.encoder.framed(images)))

    def predict(self, images: Tensor) -> Tensor:
        """The labels under the `thresholds`: places in `classes` [N], booleans [N,finding], or values [N]."""
        return self.classifier.decide(self(images))

    def unfamiliar(self, images: Tensor) -> Tensor:
        """Booleans [N]: the image is unlike those that were fitted on, so its probabilities deserve no trust."""
        return self.outputs(images)["unfamiliar"]

    def outputs(self, images: Tensor) -> dict[str, Tensor]:
        """From one pass: `probabilities`, `embeddings`, `unfamiliar`, `label`, and after `--min-accuracy` `unsure`.

        A number or a grade has `value`, `low` and `high` in place of `probabilities`, and a number has no `label`.
        """
        images = self.encoder.framed(images)
        embeddings = self.encoder(images)
        unfamiliar = self.classifier.unfamiliar(embeddings, pixel_statistics(images))
        answers = self.classifier.answers(self.classifier(embeddings), unfamiliar)
        if isinstance(target := self.classifier.target, Number):
            low, high = target.interval(answers.probabilities)
            grade = {"label": target.link.places(answers.probabilities[:, 0])} if target.link.grades else {}
            values = {"value": answers.label, "low": low, "high": high}
            return values | {"embeddings": embeddings, "unfamiliar": unfamiliar} | grade
        found = {
            "probabilities": answers.probabilities,
            "embeddings": embeddings,
            "unfamiliar": unfamiliar,
            "label": answers.label,
        }
        return found if answers.unsure is None else found | {"unsure": answers.unsure}

    @torch.no_grad()
    def drift(self, images: Tensor) -> Drift:
        """Whether these images, best 30 or more, differ from those that were fitted on: `detected` and `causes`."""
        batches = [self.encoder.framed(batch) for batch in images.split(_IMAGES_AT_ONCE)]
        embeddings = torch.cat([self.encoder(batch) for batch in batches])
        statistics = torch.cat([pixel_statistics(batch) for batch in batches])
        return copy.deepcopy(self.classifier).cpu().drift(embeddings.cpu(), statistics.cpu())

    def for_shipping(self) -> ImageClassifier:
        """A copy on the CPU that holds no image's own embedding."""
        return ImageClassifier(copy.deepcopy(self.encoder), self.classifier.for_shipping()).cpu().eval()

    def save(self, path: Path, model: ModelLike) -> None:
        """The file names no folder. So where `model` lies is noted in the cache, for the refusal of another."""
        self.classifier.save(path)
        if isinstance(model, str | os.PathLike) and (place := Path(model).expanduser()).exists() and cache_limit():
            with suppress(AugwiseError, OSError):
                write_bytes(_note_of(self.info), os.fsencode(place.resolve()))

    @classmethod
    def load(
        cls,
        model: ModelLike,
        path: str | os.PathLike[str],
        heads: Heads,
        size: int | None,
        frame: str | None,
        progress: Progress | None = None,
        deferred: bool = False,
    ) -> ImageClassifier:
        """The classifier brings its own heads, size and frame, and is refused by any encoder but its own."""
        classifier = Classifier.load(path)
        try:
            encoder = stamped_encoder(
                model, classifier.info, classifier.close_up, path, heads, size, frame, progress, deferred
            )
        except InputError as error:
            raise InputError(f"{error} {_right_model(classifier.info)}".strip()) from None
        return cls(encoder, classifier.to(encoder.mean.device)).eval()


def _right_model(info: ClassifierInfo) -> str:
    name = info.model
    with suppress(OSError):
        name = os.fsdecode(_note_of(info).read_bytes())
    return f"The classifier's own MODEL is {name}, at {info.size} px." if name else ""


def _note_of(info: ClassifierInfo) -> Path:
    return private_folder("fitted") / f"{hashlib.sha256(info.encoder.encode()).hexdigest()[:16]}.model"
