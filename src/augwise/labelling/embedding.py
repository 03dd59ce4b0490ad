"""One model's embeddings of a folder, made a part at a time, so that labelling can start before they are complete."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.saved import Classifier
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, group_ids_from
from augwise.data.loading import NoUsableImageError
from augwise.device import Machine
from augwise.drift.statistics import measure_statistics
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder, images_for, settled_spec
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress

NOT_EMBEDDED = -1
_GROWTH_FOR_NEW_METRIC = 2  # it takes a second to learn, and changes little until the sample has doubled


@dataclass(frozen=True)
class Embedded:
    """The images that are embedded so far. It never changes, so any thread may read it."""

    images: np.ndarray  # [row]: their places in the catalogue
    rows: np.ndarray  # [image of the catalogue]: its row, or NOT_EMBEDDED
    features: Tensor  # [row, feature]
    statistics: Tensor  # [row, statistic]: of their pixels
    groups: np.ndarray | None  # [row]
    metric: NeighbourMetric
    prior: Classifier | None  # a saved one to start from
    embedder_of: Callable[[int], Embedder]  # of one image of the catalogue, under the same model

    def __len__(self) -> int:
        return len(self.images)


class GrowingEmbeddings:
    """Each part goes through the cache, so a restart and `predict` find it there. Only one thread may add."""

    def __init__(self, model: Encoder | ImageClassifier, catalog: Catalog, machine: Machine) -> None:
        self.embedded: Embedded | None = None
        self.unreadable: dict[str, str] = {}  # paths, with the reasons
        self._encoder = model.encoder if isinstance(model, ImageClassifier) else model
        self._saved = model.classifier.cpu() if isinstance(model, ImageClassifier) else None
        self._own_spec = model.spec
        reading = model.spec.reading
        choices = reading.applied_to(catalog.choices) if reading else catalog.choices
        # As the model reads it, and without what concerns the whole and no part.
        self.catalog = replace(catalog, choices=choices, notices=[], left_out=[])
        self._machine = machine
        self._tried = np.zeros(len(catalog.ids), bool)
        self._named_groups = catalog.group_ids()
        self._digests = np.zeros(len(catalog.ids), np.uint64)
        self._spec: EncoderSpec | None = None
        self._embedder: Embedder | None = None
        self._features: Tensor | None = None  # with room for every image
        self._rows_in_metric = 0

    def missing(self, images: np.ndarray) -> np.ndarray:
        return images[~self._tried[images]]

    def add(self, part: np.ndarray, progress: Progress, last: bool = False) -> None:
        """Embed these images of the catalogue. With `last`, no more are to come."""
        self._spec = self._spec or settled_spec(self._own_spec, self.catalog)
        catalog = self.catalog.subset(part.tolist())
        try:
            images = images_for(self._spec, catalog, progress, embedding=False)
        except NoUsableImageError:
            if self.embedded is None:
                raise
            self.unreadable = self.unreadable | dict.fromkeys(catalog.ids, "it cannot be read like the others")
        else:
            place_of = dict(zip(catalog.ids, part.tolist(), strict=True))
            self._append(np.array([place_of[path] for path in images.ids]), images, progress, last)
            self.unreadable = self.unreadable | {file.path: file.reason for file in images.skipped}
        self._tried[part] = True

    def _append(self, places: np.ndarray, images: ImageSet, progress: Progress, last: bool) -> None:
        if self._embedder is None:
            self._embedder = Embedder.of(self._encoder, images, self._machine, progress)
        embedder = replace(self._embedder, images=images, progress=progress)
        new_features = embedder.features
        statistics = measure_statistics(embedder)
        if self._features is None:
            self._features = chunks.empty(len(self.catalog.ids), new_features.shape[1])

        before = self.embedded
        known = places if before is None else np.concatenate([before.images, places])
        features = self._features[: len(known)]
        features[-len(places) :] = new_features
        rows = np.full(len(self.catalog.ids), NOT_EMBEDDED)
        rows[known] = np.arange(len(known))
        self._digests[places] = images.digests
        named_groups = None if self._named_groups is None else self._named_groups[known]
        groups = group_ids_from(named_groups, self._digests[known], tiled=self.catalog.tiles is not None)

        if before is None or last or len(known) >= _GROWTH_FOR_NEW_METRIC * self._rows_in_metric:
            metric = NeighbourMetric(features, None, groups, self._encoder.parts, self._embedder.few_label_basis)
            self._rows_in_metric = len(known)
        else:
            metric = before.metric
        if before is not None:
            statistics = torch.cat([before.statistics, statistics])
        self.embedded = Embedded(known, rows, features, statistics, groups, metric, self._saved, self._embedder_of)

    def _embedder_of(self, image: int) -> Embedder:
        assert self._spec is not None and self._embedder is not None
        quiet = Progress(quiet=True)
        images = images_for(self._spec, self.catalog.subset([image]), quiet, embedding=False)
        return replace(self._embedder, images=images, progress=quiet)
