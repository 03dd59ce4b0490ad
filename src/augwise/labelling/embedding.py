"""One model's embeddings of a folder, made a part at a time, so that labelling can start before they are complete."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.update import Prior
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, group_ids_from
from augwise.data.loading import NoUsableImageError
from augwise.device import Machine
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder, images_for, settled_spec
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.prediction.updating import start_from
from augwise.progress import Progress

NOT_EMBEDDED = -1
_GROWTH_FOR_NEW_METRIC = 2  # it takes a second to learn, and changes little until the sample has doubled


@dataclass(frozen=True)
class Embedded:
    """The images that are embedded so far. It never changes, so any thread may read it."""

    images: np.ndarray  # [row]: their places in the catalogue
    rows: np.ndarray  # [image of the catalogue]: its row, or NOT_EMBEDDED
    features: Tensor  # [row, feature]
    groups: np.ndarray | None  # [row]
    metric: NeighbourMetric
    prior: Prior | None  # what a saved classifier knows of them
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
        self._new_site = False  # the images differ from those of the saved classifier
        self._rows_tested = 0  # for that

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
        was_new_site = self._new_site
        if self._saved is not None and len(images) > self._rows_tested:  # the largest part says most
            self._new_site = start_from(self._saved, embedder).prior.new_site
            self._rows_tested = len(images)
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

        outgrown = last or len(known) >= _GROWTH_FOR_NEW_METRIC * self._rows_in_metric
        if before is not None and not outgrown and self._new_site == was_new_site:
            self.embedded = Embedded(known, rows, features, groups, before.metric, before.prior, self._embedder_of)
            return
        saved = self._saved
        mean = None if saved is None or self._new_site else saved.mean
        metric = NeighbourMetric(features, None, groups, self._encoder.parts, self._embedder.few_label_basis, mean)
        prior = None if saved is None else Prior.of(saved, features, metric, self._new_site)
        self._rows_in_metric = len(known)
        self.embedded = Embedded(known, rows, features, groups, metric, prior, self._embedder_of)

    def _embedder_of(self, image: int) -> Embedder:
        assert self._spec is not None and self._embedder is not None
        quiet = Progress(quiet=True)
        images = images_for(self._spec, self.catalog.subset([image]), quiet, embedding=False)
        return replace(self._embedder, images=images, progress=quiet)
