"""A classifier's answers for a data set, and the images that deserve a person's time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import as_marks, labelled_rows, labels_of, own_test
from augwise.classifiers.thresholds import confidence_in
from augwise.data.imageset import ImageSet
from augwise.drift.detection import detect_drift
from augwise.drift.results import Drift
from augwise.drift.statistics import measure_statistics
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder
from augwise.prediction.fitting import Fitted
from augwise.prediction.maps import ClassMaps
from augwise.prediction.selection import cover, uncertainty


@dataclass(frozen=True)
class Answers:
    images: ImageSet
    classifier: Classifier
    probabilities: Tensor  # [image, class]
    unfamiliar: Tensor  # [image]
    drift: Drift | None  # None if the classifier was fitted on these images
    label_next: list[int]
    doubted: list[int]
    maps: ClassMaps | None = None

    @classmethod
    def of(cls, classifier: Classifier, embedder: Embedder, fitted: Fitted | None, suggest: int) -> Answers:
        images, features = embedder.images, embedder.features
        statistics = measure_statistics(embedder)
        batches = zip(features.split(chunks.ROWS), statistics.split(chunks.ROWS), strict=True)
        unfamiliar = torch.cat([classifier.unfamiliar(*batch) for batch in batches])

        if fitted is not None and fitted.images is images:
            probabilities = torch.from_numpy(fitted.estimator.label_distributions_)
            label_next = _label_next(embedder, fitted.estimator.metric_, probabilities, classifier, suggest)
            return cls(images, classifier, probabilities, unfamiliar, None, label_next, fitted.estimator.doubted_)

        probabilities = probabilities_for(classifier, features)
        drift = Drift.unchecked()
        if classifier.reference is not None:
            drift = detect_drift(classifier.reference, features, statistics, probabilities, images.group_ids)
        label_next = _label_next(embedder, NeighbourMetric.of_images(embedder), probabilities, classifier, suggest)
        return cls(images, classifier, probabilities, unfamiliar, drift, label_next, [])

    def with_maps(self, embedder: Embedder) -> Answers:
        return replace(self, maps=self.maps_of(embedder, np.arange(len(self.images))))

    def maps_of(self, embedder: Embedder, rows: np.ndarray) -> ClassMaps:
        """Of each image's label. Of several findings, of the likeliest."""
        given = as_marks(self.labels[rows], len(self.classifier.info.classes))
        classes = (self.probabilities[rows] + given).argmax(dim=1)
        return ClassMaps.of(embedder, self.classifier, rows, classes)

    @cached_property
    def labels(self) -> Tensor:
        """Class numbers [image], or booleans [image, finding]."""
        return torch.cat([self.classifier.decide(part) for part in self.probabilities.split(chunks.ROWS)])

    @cached_property
    def confidence(self) -> Tensor:
        """[image]"""
        return confidence_in(self.labels, self.probabilities)

    @cached_property
    def unsure(self) -> Tensor | None:
        """[image]: left to a person. None unless an accuracy was asked for."""
        return self.classifier.answers(self.probabilities, self.unfamiliar).unsure


def probabilities_for(classifier: Classifier, features: Tensor) -> Tensor:
    found = chunks.empty(len(features), len(classifier.info.classes))
    for chunk, part in zip(found.split(chunks.ROWS), features.split(chunks.ROWS), strict=True):
        chunk.copy_(classifier(part))
    return found


def _label_next(
    embedder: Embedder, metric: NeighbourMetric, probabilities: Tensor, classifier: Classifier, count: int
) -> list[int]:
    images = embedder.images
    known = labelled_rows(labels_of(images))
    pool = np.setdiff1d(np.arange(len(images)), np.union1d(known, own_test(images)))
    weights = uncertainty(probabilities[pool], classifier.multilabel)
    return cover(metric, embedder.features, pool, weights, known, count, images.group_ids)
