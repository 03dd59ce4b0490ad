"""A classifier's answers for a data set, the images that deserve a person's time, and the table of them all."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.data.labels.findings import findings_cell
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, listing
from augwise.models.encoder import Encoder
from augwise.prediction.classifier import Classifier
from augwise.prediction.expectation import UNCERTAIN, confidence_of
from augwise.prediction.fitting import Fit
from augwise.prediction.label_table import label_cell
from augwise.prediction.probe import labelled_rows
from augwise.prediction.results import Flagged, Prediction, Validation
from augwise.prediction.selection import CHOSEN_BY, cover, uncertainty
from augwise.prediction.space import Space, own_test
from augwise.storage.tables import path_cell, text_cell, write_csv


def fit_images(embedder: Embedder, encoder: Encoder, chosen_by: list[str]) -> Fit:
    """On every label but those of the user's own test split."""
    images, space = embedder.images, Space.of_images(embedder, encoder.parts)
    labels = images.findings or images.target
    if not (fit := labels and Fit.of(space, embedder.features, labels, chosen_by, images.group_ids, own_test(images))):
        raise InputError(f"{images.name} needs labels of two classes and two groups outside its test split. Add some.")
    if lonely := listing(fit.unvalidated_classes):
        embedder.progress.notice(
            f"These classes have one labelled image or group, so they cannot be validated: {lonely}."
        )
    return fit


@dataclass(frozen=True)
class Review:
    """`fit` and the images that it `learnt` from are None if the classifier was loaded."""

    images: ImageSet
    classifier: Classifier
    probabilities: Tensor  # [image, class]
    unfamiliar: Tensor  # [image]
    label_next: list[int]
    fit: Fit | None
    learnt: ImageSet | None

    @classmethod
    def of(
        cls, classifier: Classifier, embedder: Embedder, count: int, fit: Fit | None, learnt: ImageSet | None
    ) -> Review:
        images, features, parts = embedder.images, embedder.features, embedder.features.split(chunks.ROWS)
        if fit and learnt is images:
            probabilities, space = fit.probabilities, fit.examples.space
        else:
            probabilities = torch.cat([classifier(part) for part in parts])
            space = Space(features, group_ids=images.group_ids)
        labels = images.findings or images.target
        known = labelled_rows(labels) if labels else np.zeros(0, np.int64)
        pool = np.setdiff1d(np.arange(len(images)), np.union1d(known, own_test(images)))
        weights = uncertainty(probabilities[pool], classifier.card.task == "multilabel")
        label_next = cover(space, features, pool, weights, known, count, images.group_ids)
        unfamiliar = torch.cat([classifier.unfamiliar(part) for part in parts])
        return cls(images, classifier, probabilities, unfamiliar, label_next, fit, learnt)

    @property
    def multilabel(self) -> bool:
        return self.classifier.card.task == "multilabel"

    @property
    def doubted(self) -> list[int]:
        """Of the images that were learnt from."""
        return self.fit.doubted if self.fit else []

    def prediction(self) -> Prediction:
        card, probabilities = self.classifier.card, self.probabilities
        if self.multilabel:
            counts = (probabilities > 0.5).sum(dim=0)
        else:
            counts = probabilities.argmax(dim=1).bincount(minlength=len(card.classes))
        found = Prediction(
            **{name: getattr(card, name) for name in Validation.model_fields},
            images=len(self.images),
            counts=dict(zip(card.classes, counts.tolist(), strict=True)),
            expected_here=self.learnt is self.images and self.fit is not None and len(self.fit.unlabelled) > 0,
            unfamiliar=int(self.unfamiliar.sum()),
            label_next=[self._flagged(self.images.ids[image], probabilities[image]) for image in self.label_next],
        )
        if (fit := self.fit) and (learnt := self.learnt) and (labels := learnt.findings or learnt.target):
            found.test, found.test_multilabel = fit.score(labels, own_test(learnt), learnt.group_ids)
            given = fit.validated.targets[fit.rows.searchsorted(fit.doubted)]
            found.likely_wrong = [
                self._flagged(learnt.ids[image], fit.probabilities[image], target)
                for image, target in zip(fit.doubted, given, strict=True)
            ]
        return found

    def _flagged(self, path: str, probabilities: Tensor, given: Tensor | None = None) -> Flagged:
        names = self.classifier.card.classes
        if self.multilabel:  # the finding that is least certain, or most at odds with the given ones
            place = int(
                (-(probabilities - 0.5).abs() if given is None else (probabilities - given.float()).abs()).argmax()
            )
            names, given = [names[place], f"no {names[place]}"], None
            probabilities = torch.stack([probabilities[place], 1 - probabilities[place]])
        first, second = probabilities.topk(2).indices.tolist()
        other = second if given is None else int(given)
        return Flagged(
            path=path,
            label=names[first],
            confidence=float(probabilities[first]),
            other=names[other],
            other_probability=float(probabilities[other]),
        )

    def write_table(self, path: Path, chosen_by: list[str]) -> None:
        """`chosen_by` is kept, since the table may be given back as labels."""
        images, classes = self.images, self.classifier.card.classes
        places = {image: place for place, image in enumerate(self.label_next, start=1)}
        doubted, unfamiliar = set(self.doubted if self.learnt is images else ()), self.unfamiliar.tolist()
        confidences = confidence_of(self.probabilities, self.multilabel).tolist()
        millionths = cache(lambda count: f"{count / 1e6:.6f}")  # with many classes, most cells repeat

        def row(image: int, probabilities: np.ndarray) -> list[object]:
            if self.multilabel:
                label = findings_cell(classes[code] for code in np.flatnonzero(probabilities > 0.5))
            else:
                label = classes[probabilities.argmax()]
            given = label_cell(images, image)
            how = UNCERTAIN if image in places else text_cell(chosen_by[image]) if given else ""
            return [
                *(path_cell(images.ids[image]), text_cell(label), f"{confidences[image]:.6f}"),
                *(given, "yes" * (image in doubted), places.get(image, "")),
                *map(millionths, np.rint(probabilities.astype(np.float64) * 1e6).tolist()),
                *("yes" * unfamiliar[image], how),
            ]

        header = ["path", "label", "confidence", "given_label", "likely_wrong", "label_next"]
        header += [*(f"p_{name}" for name in classes), "unfamiliar", CHOSEN_BY]
        write_csv(path, header, (row(*each) for each in enumerate(self.probabilities.numpy())))
