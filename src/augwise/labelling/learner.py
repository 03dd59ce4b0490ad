"""What the labels so far say: a classifier, and the images to ask for next. Everything here works on a snapshot."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from augwise.classifiers.estimator import FewLabelClassifier, TooFewLabelsError
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.results import Expected
from augwise.classifiers.targets import own_test
from augwise.data.imageset import Findings, ImageSet, Labels
from augwise.data.labels.chosen_by import RANDOM
from augwise.labelling.table import Entry, Names
from augwise.prediction.selection import choose


@dataclass(frozen=True)
class Guesses:
    """All that the page shows of a fit, worked out beforehand so that no request waits for it."""

    fit: FewLabelClassifier
    probabilities: np.ndarray  # [image, class]
    doubted: list[str]
    expected: Expected | None
    multilabel: bool
    labelled: Mapping[str, Entry]  # what it was fitted on

    def likely(self, image: int) -> dict[str, float]:
        return dict(zip(self.fit.classes_, self.probabilities[image].tolist(), strict=True))

    def guess(self, image: int) -> Names:
        likely = self.likely(image)
        if self.multilabel:
            return tuple(sorted(name for name, probability in likely.items() if probability > 0.5))
        return (max(likely, key=likely.__getitem__),)

    def surest(self, name: str) -> np.ndarray:
        """The images that are taken for this class, the surest first."""
        if name not in self.fit.classes_:
            return np.zeros(0, np.int64)
        every = self.probabilities
        own = every[:, self.fit.classes_.tolist().index(name)]
        # A batch confirms all of an image's findings, so the least certain one counts.
        taken, certainty = (own > 0.5, abs(every - 0.5).min(axis=1)) if self.multilabel else (own == every.max(1), own)
        return np.flatnonzero(taken)[np.argsort(-certainty[taken], kind="stable")]


class Learner:
    def __init__(self, images: ImageSet, features: Tensor, space: NeighbourMetric, seed: int) -> None:
        self.ids, self.index_of = images.ids, {path: image for image, path in enumerate(images.ids)}
        # The user's own test split is for scoring: it is neither learnt from nor asked for.
        self.usable = ~np.isin(np.arange(len(images)), own_test(images))
        self._features, self._space, self._group_ids, self._seed = features, space, images.group_ids, seed
        self._shuffled = np.random.default_rng(seed % 2**32).permutation(np.flatnonzero(self.usable))

    def fit(self, entries: Mapping[str, Entry], multilabel: bool) -> Guesses | None:
        labels, chosen_by = self._arrays(entries, multilabel)
        if labels is None:
            return None
        try:
            fit = FewLabelClassifier(repeats=1).fit(
                self._features, labels, self._group_ids, chosen_by, metric=self._space
            )
        except TooFewLabelsError:
            return None
        doubted = [self.ids[image] for image in fit.doubted_]
        return Guesses(fit, fit.label_distributions_, doubted, fit.expected_, multilabel, entries)

    def choose(
        self, entries: Mapping[str, Entry], multilabel: bool, guesses: Guesses | None, count: int
    ) -> dict[str, str]:
        """Paths, each with how it was chosen. None has a label or a `chosen_by` in `entries`."""
        labels, chosen_by = self._arrays(entries, multilabel)
        options: dict[str, Any] = {
            "chosen_by": chosen_by,
            "group_ids": self._group_ids,
            "classifier": guesses and guesses.fit,
        }
        choices = choose(
            self._features, labels, np.flatnonzero(self.usable), count, metric=self._space, seed=self._seed, **options
        )
        return {self.ids[choice.image]: choice.chosen_by for choice in choices}

    def draw(self, entries: Mapping[str, Entry], count: int) -> dict[str, str]:
        """As `choose`, but at random and at once."""
        free = (self.ids[image] for image in self._shuffled if entries.get(self.ids[image], Entry()) == Entry())
        return dict.fromkeys(itertools.islice(free, count), RANDOM)

    def _arrays(self, entries: Mapping[str, Entry], multilabel: bool) -> tuple[Labels | Findings | None, list[str]]:
        nothing = Entry()
        rows = [entries.get(path, nothing) if use else nothing for path, use in zip(self.ids, self.usable, strict=True)]
        chosen_by = [row.chosen_by.casefold() for row in rows]
        if not any(row.labels for row in rows):
            return None, chosen_by
        if multilabel:
            return Findings.from_sets([row.labels for row in rows]), chosen_by
        return Labels.from_names([row.labels[0] if row.labels else None for row in rows]), chosen_by
