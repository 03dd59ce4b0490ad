"""A classifier's answers for a data set, and the images that deserve a person's time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.saved import Answers, Classifier
from augwise.classifiers.targets import labelled_rows, labels_of, taking_turns
from augwise.data.imageset import ImageSet
from augwise.drift.results import Drift
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder
from augwise.prediction.fitting import Embedded, Fitted
from augwise.prediction.group_answers import GroupAnswers, are_answered
from augwise.prediction.maps import ClassMaps
from augwise.prediction.selection import cover, uncertainty

_MAPPED_EXAMPLES = 6  # each costs as much as embedding two or three images


@dataclass(frozen=True)
class Predicted:
    images: ImageSet
    classifier: Classifier
    answers: Answers
    label_next: list[int]
    drift: Drift | None  # unless the classifier was fitted on these images
    fitted: Fitted | None  # if it was
    maps: ClassMaps | None = None  # of every image
    example_maps: ClassMaps | None = None  # or else of a few

    @classmethod
    def of(
        cls, classifier: Classifier, images: ImageSet, embedded: Embedded, suggest: int, fitted: Fitted | None = None
    ) -> Predicted:
        """`fitted` is the classifier's fit, if that was on these images."""
        probabilities = fitted.probabilities if fitted else classifier.probabilities(embedded.features)
        drift = None if fitted else classifier.drift(embedded.features, embedded.statistics, embedded.groups)
        batches = zip(embedded.features.split(chunks.ROWS), embedded.statistics.split(chunks.ROWS), strict=True)
        unfamiliar = torch.cat([classifier.unfamiliar(*batch) for batch in batches])

        known = labelled_rows(labels_of(images))
        pool = np.setdiff1d(np.arange(len(images)), np.union1d(known, embedded.test))
        weights = uncertainty(classifier.target, probabilities[pool])
        label_next = cover(embedded.metric, embedded.features, pool, weights, known, suggest, embedded.groups)
        return cls(images, classifier, classifier.answers(probabilities, unfamiliar), label_next, drift, fitted)

    @property
    def doubted(self) -> list[int]:
        """The images whose given label is likely wrong, the least believable first."""
        return self.fitted.doubted if self.fitted and not self.has_labels_of_groups else []

    @cached_property
    def groups(self) -> GroupAnswers | None:
        if not are_answered(self.images):
            return None
        return GroupAnswers.of(self.classifier, self.images, self.answers.probabilities)

    @property
    def has_labels_of_groups(self) -> bool:
        """They are known to hold for only a few of each group's images, so no image can be judged by them."""
        groups = self.groups
        return bool(groups and groups.pooling.from_witnesses and (given := groups.labels()) and given.of_groups)

    @cached_property
    def marks(self) -> Tensor:
        """Booleans [image, class]: its label holds that class."""
        return self.classifier.target.members(self.answers.label, len(self.classifier.info.classes))

    @cached_property
    def categories(self) -> tuple[list[str], np.ndarray]:
        """The classes or grades, and the answers as places among them. A number has none, and gives its values."""
        info = self.classifier.info
        if info.link and info.link.scale.grades:
            return list(info.link.scale.grades), info.link.places(self.answers.probabilities[:, 0]).numpy()
        return [] if info.link else info.classes, self.answers.label.numpy()

    def with_maps(self, embedder: Embedder) -> Predicted:
        rows = np.arange(len(self.images))
        return replace(self, maps=ClassMaps.of(embedder, self.classifier, rows, self._mapped_classes))

    def with_example_maps(self, embedder: Embedder) -> Predicted:
        """Of the surest answers, with the classes taking turns. Of a number, the highest."""
        classes = self._mapped_classes
        ranked = self.answers.probabilities[:, 0] if self.classifier.info.link else self.answers.confidence
        surest_first = ranked.argsort(descending=True, stable=True).numpy()
        rows = surest_first[taking_turns(classes[surest_first].numpy())[:_MAPPED_EXAMPLES]]
        return replace(self, example_maps=ClassMaps.of_few(embedder, self.classifier, rows, classes[rows]))

    @property
    def _mapped_classes(self) -> Tensor:
        """[image]: its label. Of several findings, the likeliest."""
        batches = zip(self.answers.probabilities.split(chunks.ROWS), self.marks.split(chunks.ROWS), strict=True)
        return torch.cat([(probabilities + marks).argmax(dim=1) for probabilities, marks in batches])
