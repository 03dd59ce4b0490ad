"""What the labels so far say: a classifier, and the images to ask for next. Everything here works on a snapshot."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from augwise.classifiers.fitting import TooFewLabelsError
from augwise.classifiers.results import Expected
from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, Findings, ImageSet, Labels
from augwise.data.sample import random_order
from augwise.labelling.embedding import NOT_EMBEDDED, Embedded
from augwise.labels.chosen_by import RANDOM
from augwise.labels.findings import Names
from augwise.labels.table import LabelRow
from augwise.prediction import fitting
from augwise.prediction.maps import ClassMaps
from augwise.prediction.selection import choose

Rows = Mapping[str, LabelRow]  # by path


@dataclass(frozen=True)
class Guesses:
    """All that the page shows of a classifier, worked out beforehand so that no request waits for it."""

    fitted: fitting.Fitted
    embedded: Embedded
    labelled: Rows  # what it was fitted on
    doubted: list[str]

    @property
    def classes(self) -> list[str]:
        return self.fitted.classifier.info.classes

    @property
    def expected(self) -> Expected | None:
        """A saved classifier guesses before there are enough labels to say how well."""
        return self.fitted.classifier.info.expected

    def likely(self, image: int) -> dict[str, float]:
        """Empty for an image that is not embedded yet."""
        row = self.embedded.rows[image]
        if row == NOT_EMBEDDED:
            return {}
        return dict(zip(self.classes, self.fitted.probabilities[row].tolist(), strict=True))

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

    def usable_among(self, paths: Rows | Mapping[str, str]) -> np.ndarray:
        images = np.array([self.index_of[path] for path in paths if path in self.index_of], np.int64)
        return images[self._usable[images]]

    def fit(self, embedded: Embedded, labelled: Rows, multilabel: bool) -> Guesses | None:
        labels, chosen_by = self._by_row(embedded, labelled, multilabel)
        arrays = fitting.Embedded(embedded.features, embedded.statistics, embedded.metric, embedded.groups)
        try:
            fitted = fitting.fit(arrays, labels, embedded.prior, chosen_by=chosen_by)
        except TooFewLabelsError:
            return None
        return Guesses(fitted, embedded, labelled, [self.ids[embedded.images[row]] for row in fitted.doubted])

    def choose(
        self, embedded: Embedded, taken: Rows, multilabel: bool, guesses: Guesses | None, count: int
    ) -> dict[str, str]:
        """Paths, each with how it was chosen. None has a label or a `chosen_by` in `taken`."""
        labels, chosen_by = self._by_row(embedded, taken, multilabel)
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

    def _by_row(self, embedded: Embedded, given: Rows, multilabel: bool) -> tuple[Labels | Findings | None, list[str]]:
        """The labels and `chosen_by` of the embedded images. It loops over `given` alone, which is far shorter."""
        chosen_by = [""] * len(embedded)
        names_of: dict[int, Names] = {}
        for path, (labels, how) in given.items():
            row = embedded.rows[self.index_of[path]] if path in self.index_of else NOT_EMBEDDED
            if row != NOT_EMBEDDED:
                chosen_by[row] = how.casefold()
                if labels is not None:
                    names_of[row] = labels
        if not names_of or not (embedded.prior or any(names_of.values())):
            return None, chosen_by
        rows = list(names_of)
        if multilabel:
            findings = Findings.from_sets(list(names_of.values()))
            present = np.zeros((len(embedded), len(findings.classes)), bool)
            present[rows] = findings.present
            return Findings(findings.classes, present, np.isin(np.arange(len(embedded)), rows)), chosen_by
        own = Labels.from_names([names[0] for names in names_of.values()])
        codes = np.full(len(embedded), NO_LABEL)
        codes[rows] = own.codes
        return Labels(own.classes, codes), chosen_by
