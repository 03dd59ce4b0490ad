"""What the labels so far say, on embeddings that grow a part at a time: a classifier, and what to ask for next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.results import Expected, ExpectedNumbers
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import CLASSES, Target
from augwise.data.catalog import Catalog, random_order
from augwise.data.imageset import Findings, ImageSet, Labels, group_ids_from
from augwise.data.loading import NoUsableImageError
from augwise.data.scale import Numbers
from augwise.device import Machine
from augwise.drift.statistics import measure_statistics
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder, images_for, settled_spec
from augwise.embeddings.whole_groups import features_of
from augwise.labels.chosen_by import RANDOM
from augwise.labels.findings import Names
from augwise.labels.numbers import Asked, read_cells
from augwise.labels.table import Rows
from augwise.models.encoder import Encoder
from augwise.prediction import fitting
from augwise.prediction.framing import framed_for_images
from augwise.prediction.maps import ClassMaps
from augwise.prediction.selection import choose
from augwise.progress import Progress
from augwise.sources import sample_catalog

NOT_EMBEDDED = -1
_IMAGES_FOR_FRAMING = 16
_GROWTH_FOR_NEW_METRIC = 2  # it takes a second to learn, and changes little until the sample has doubled


@dataclass(frozen=True, kw_only=True)
class Embedded(fitting.Embedded):
    """The images that are embedded so far. It never changes, so any thread may read it."""

    images: np.ndarray  # [row]: their places in the catalogue
    rows: np.ndarray  # [image of the catalogue]: its row, or NOT_EMBEDDED
    prior: Classifier | None  # a saved one to start from
    embedder_of: Callable[[int], Embedder]  # of one image of the catalogue, under the same model

    def __len__(self) -> int:
        return len(self.images)


class GrowingEmbeddings:
    """Each part goes through the cache, so a restart and `predict` find it there. Only one thread may add."""

    def __init__(
        self, model: Encoder | ImageClassifier, catalog: Catalog, machine: Machine, frame: str | None = None
    ) -> None:
        self.embedded: Embedded | None = None
        self.unreadable: dict[str, str] = {}  # paths, with the reasons
        self._encoder = model.encoder if isinstance(model, ImageClassifier) else model
        self._saved = model.classifier.cpu() if isinstance(model, ImageClassifier) else None
        reading = model.spec.reading
        choices = reading.applied_to(catalog.choices) if reading else catalog.choices
        # As the model reads it, and without what concerns the whole and no part.
        self.catalog = replace(catalog, choices=choices, notices=[], left_out=[])
        self._machine = machine
        if self._saved is None:  # a few images say whether these are strips
            few = sample_catalog(self.catalog, _IMAGES_FOR_FRAMING)
            model = self._encoder = framed_for_images(self._encoder, few, frame, Progress(quiet=True))[0]
        self._spec = settled_spec(model.spec, self.catalog)
        self._tried = np.zeros(len(catalog.ids), bool)
        self._named_groups = catalog.group_ids()
        self._digests = np.zeros(len(catalog.ids), np.uint64)  # copies share one
        self._embedder: Embedder | None = None
        self._features: Tensor | None = None  # with room for every image
        self._rows_in_metric = 0

    def missing(self, images: np.ndarray) -> np.ndarray:
        return images[~self._tried[images]]

    def add(self, part: np.ndarray, progress: Progress, last: bool = False) -> None:
        """Embed these images of the catalogue. With `last`, no more are to come."""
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

    def join_copies(self, labels: Mapping[int, str]) -> None:
        """Keep the copies among these labelled images in one fold, as `predict` does."""
        assert self.embedded
        catalog = self.catalog.subset(list(labels))
        catalog = replace(
            catalog, splits=["train"] * len(labels), columns={"label": list(labels.values())}, findings=None
        )
        images = images_for(self._spec, catalog, Progress(quiet=True), embedding=False)
        _, firsts, copy_of = np.unique(images.copy_ids, return_index=True, return_inverse=True)
        self._digests[list(labels)] = images.digests[firsts[copy_of]]
        self.embedded = replace(self.embedded, groups=self._groups(self.embedded.images))

    def _groups(self, images: np.ndarray) -> np.ndarray | None:
        named = None if self._named_groups is None else self._named_groups[images]
        return group_ids_from(named, self._digests[images], tiled=self.catalog.parts is not None)

    def _append(self, places: np.ndarray, images: ImageSet, progress: Progress, last: bool) -> None:
        if self._embedder is None:
            self._embedder = Embedder.of(self._encoder, images, self._machine, progress)
        embedder = replace(self._embedder, images=images, progress=progress)
        new_features = features_of(embedder, self.catalog, self._spec)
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
        groups = self._groups(known)

        if before is None or last or len(known) >= _GROWTH_FOR_NEW_METRIC * self._rows_in_metric:
            metric = NeighbourMetric(features, None, groups, self._encoder.parts, self._embedder.few_label_basis)
            self._rows_in_metric = len(known)
        else:
            metric = before.metric
        taught, foregone = self._spec.learnt_rows(images), self._spec.foregone_answers(images)
        if before is not None:
            statistics = torch.cat([before.statistics, statistics])
            taught = np.concatenate([before.taught, len(before) + taught])
            foregone = {**before.foregone, **{len(before) + row: answer for row, answer in foregone.items()}}
        self.embedded = Embedded(
            features,
            statistics,
            metric,
            groups,
            taught=taught,
            foregone=foregone,
            images=known,
            rows=rows,
            prior=self._saved,
            embedder_of=self._embedder_of,
        )

    def _embedder_of(self, image: int) -> Embedder:
        assert self._embedder is not None
        quiet = Progress(quiet=True)
        images = images_for(self._spec, self.catalog.subset([image]), quiet, embedding=False)
        return replace(self._embedder, images=images, progress=quiet)


@dataclass(frozen=True)
class Guesses:
    """All that the page shows of a classifier, worked out beforehand so that no request waits for it."""

    fitted: fitting.Fitted
    embedded: Embedded
    labelled: Rows  # what it was fitted on
    doubted: list[str]

    @property
    def classes(self) -> list[str]:
        """Or the grades. A number has none."""
        info = self.fitted.classifier.info
        return list(info.link.scale.grades or ()) if info.link else info.classes

    @property
    def expected(self) -> Expected | ExpectedNumbers | None:
        """A saved classifier guesses before there are enough labels to say how well."""
        return self.fitted.classifier.info.expected

    def covers(self, image: int) -> bool:
        return bool(self.embedded.rows[image] != NOT_EMBEDDED)

    def likely(self, image: int) -> dict[str, float]:
        """By class. A number or a grade has no probabilities."""
        if self.fitted.classifier.info.link:
            return {}
        return dict(zip(self.classes, self.fitted.probabilities[self.embedded.rows[image]].tolist(), strict=True))

    def guess(self, image: int) -> Names:
        classifier = self.fitted.classifier
        answer = classifier.decide(self.fitted.probabilities[self.embedded.rows[image]])
        return tuple(sorted(classifier.target.names(answer, self.classes)))

    def mapped(self, image: int) -> tuple[ImageSet, ClassMaps]:
        """That image alone, and where its likeliest class is seen in it."""
        likeliest = self.fitted.probabilities[self.embedded.rows[image]].argmax()
        embedder = self.embedded.embedder_of(image)
        return embedder.images, ClassMaps.of(embedder, self.fitted.classifier, np.arange(1), likeliest[None])

    def surest(self, name: str) -> np.ndarray:
        """The images that are taken for this class, the surest first. A batch confirms all of an image's findings."""
        if name not in self.classes:
            return np.zeros(0, np.int64)
        classifier, probabilities = self.fitted.classifier, self.fitted.probabilities
        if link := classifier.info.link:  # those furthest from the neighbouring grades
            place, outputs = self.classes.index(name), probabilities[:, 0]
            first, last = [-torch.inf, *link.cuts, torch.inf][place : place + 2]
            depth = (outputs - first).minimum(last - outputs)
            return self.embedded.images[depth.argsort(descending=True, stable=True)[: int((depth > 0).sum())].numpy()]
        answers = classifier.decide(probabilities)
        rows = np.flatnonzero(classifier.target.marks(answers, len(self.classes))[:, self.classes.index(name)].numpy())
        confidence = classifier.target.confidence(probabilities[rows], answers[rows])
        return self.embedded.images[rows[confidence.argsort(descending=True, stable=True).numpy()]]


class Learner:
    def __init__(self, catalog: Catalog, seed: int) -> None:
        self.ids = catalog.ids
        self.index_of = {path: image for image, path in enumerate(catalog.ids)}
        # The user's own test split is for scoring: it is neither learnt from nor asked for.
        self._usable = catalog.held_out | (np.array(catalog.splits) != "test")
        order = random_order(len(catalog.ids), seed)
        # Images are embedded and drawn in this order, so those embedded so far are a random sample of the folder.
        self.order = order[self._usable[order]]
        self._seed = seed

    def usable_among(self, paths: Rows) -> np.ndarray:
        images = np.array([self.index_of[path] for path in paths if path in self.index_of], np.int64)
        return images[self._usable[images]]

    def fit(self, embedded: Embedded, labelled: Rows, task: Target | Asked) -> Guesses:
        """Raises TooFewLabelsError."""
        labels, chosen_by = self._by_row(embedded, labelled, task)
        fitted = fitting.fit(embedded, labels, embedded.prior, chosen_by=chosen_by)
        return Guesses(fitted, embedded, labelled, [self.ids[embedded.images[row]] for row in fitted.doubted])

    def choose(
        self, embedded: Embedded, taken: Rows, task: Target | Asked, guesses: Guesses | None, count: int
    ) -> dict[str, str]:
        """Paths, each with how it was chosen. None has a label or a `chosen_by` in `taken`."""
        labels, chosen_by = self._by_row(embedded, taken, task)
        choices = choose(
            embedded.features,
            labels,
            np.arange(len(embedded)),
            count,
            chosen_by=chosen_by,
            group_ids=embedded.groups,
            metric=embedded.metric,
            classifier=guesses.fitted.fit if guesses else None,
            seed=self._seed,
        )
        return {self.ids[embedded.images[choice.image]]: choice.chosen_by for choice in choices}

    def draw(self, taken: Rows, unreadable: Container[str], count: int) -> dict[str, str]:
        """As `choose`, but at random and at once, with no need for embeddings."""
        paths = (self.ids[image] for image in self.order)
        free = (path for path in paths if path not in taken and path not in unreadable)
        return dict.fromkeys(itertools.islice(free, count), RANDOM)

    def _by_row(
        self, embedded: Embedded, given: Rows, task: Target | Asked
    ) -> tuple[Labels | Findings | None, list[str]]:
        """The labels and `chosen_by` of the embedded images."""
        chosen_by = [""] * len(embedded)
        names: list[Names | None] = [None] * len(embedded)
        for path, (labels, how) in given.items():
            row = embedded.rows[self.index_of[path]] if path in self.index_of else NOT_EMBEDDED
            if row != NOT_EMBEDDED:
                chosen_by[row] = how.casefold()
                names[row] = labels
        if not any(names) and not (embedded.prior and () in names):
            return None, chosen_by
        if isinstance(task, Target):
            return task.labels_from(names), chosen_by
        cells = {path: labels[0] for path, (labels, _) in given.items() if labels}
        scale, spelling = read_cells("label", cells, task)
        spelt = [[spelling[own[0]]] if own and own[0] in spelling else None for own in names]
        return Numbers.on(scale, CLASSES.labels_from(spelt)), chosen_by
