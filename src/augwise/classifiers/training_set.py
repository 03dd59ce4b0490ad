"""The labelled images that a regression learns from, each with its views."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from augwise.classifiers.targets import Target, classes_among, target_for
from augwise.data.imageset import Findings, Labels
from augwise.embeddings import chunks

# A view's least and greatest weight, and the labels at which it is 1. More costs accuracy on unchanged images.
_VIEW_WEIGHTS = (0.25, 2.0)
_LABELS_PER_WEIGHT = 800


@dataclass(frozen=True)
class Views:
    """Embeddings of changed copies of labelled images."""

    features: Tensor  # [view, feature]
    rows: np.ndarray  # [view]: the image that it shows
    changes: np.ndarray  # [view]: the name of the change

    @classmethod
    def none(cls, dim: int) -> Views:
        return cls(torch.zeros(0, dim), np.zeros(0, np.int64), np.zeros(0, str))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> Views:
        return Views(self.features[chosen], self.rows[chosen], self.changes[chosen])

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.changes.tolist()))

    def under(self, changes: list[str]) -> Views:
        return self[np.isin(self.changes, changes)]

    def of_rows(self, rows: np.ndarray) -> Views:
        """The views of these images, which are numbered anew by their place in `rows`."""
        own = self[np.isin(self.rows, rows)]
        order = rows.argsort()
        return replace(own, rows=order[rows[order].searchsorted(own.rows)])


@dataclass
class TrainingSet:
    """Embeddings are centred and of unit length. A subset takes its images' views along, so no fold parts them."""

    unit: Tensor
    targets: Tensor
    class_count: int
    groups: np.ndarray | None
    views: Views
    target: Target
    # A subset remembers where it came from, so that the folds share one product with each mapping.
    _origin: tuple[TrainingSet, np.ndarray] | None = field(default=None, init=False)
    _products: dict[Tensor, TrainingSet] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        unit: Tensor,
        labels: Labels | Findings,
        rows: np.ndarray,
        groups: np.ndarray | None = None,
        classes: list[str] | None = None,
    ) -> TrainingSet:
        """Of the labelled images `rows`, which `unit` and `groups` are of, without views."""
        target, classes = target_for(labels, rows), classes or classes_among(labels, rows)
        return cls(unit, target.truth(labels, rows, classes), len(classes), groups, Views.none(unit.shape[1]), target)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray) -> TrainingSet:
        groups = None if self.groups is None else self.groups[rows]
        unit = chunks.rows_of(self.unit, rows)
        subset = replace(self, unit=unit, targets=self.targets[rows], groups=groups, views=self.views.of_rows(rows))
        subset._origin = (self, rows) if len(self) <= chunks.ROWS else None
        return subset

    def through(self, mapping: Tensor) -> TrainingSet:
        """With each embedding multiplied by `mapping` [feature, column]."""
        if self._origin is not None:
            whole, rows = self._origin
            return whole.through(mapping)[rows]
        if mapping in self._products:
            return self._products[mapping]
        views = replace(self.views, features=self.views.features @ mapping)
        product = replace(self, unit=times(self.unit, mapping), views=views)
        if len(self) <= chunks.ROWS:
            self._products[mapping] = product
        return product

    @property
    def counts(self) -> Tensor:
        """[class]"""
        parts = self.targets.split(chunks.ROWS)
        return torch.stack([self.target.members(part, self.class_count).sum(dim=0) for part in parts]).sum(dim=0)

    @property
    def strata(self) -> np.ndarray:
        return self.target.strata(self.targets)

    @property
    def group_numbers(self) -> np.ndarray:
        """[image], from 0 without gaps. Without groups, each image is its own."""
        return np.arange(len(self)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    def under(self, changes: list[str]) -> TrainingSet:
        """With the views of these changes alone."""
        return replace(self, views=self.views.under(changes))

    def marks(self, rows: np.ndarray | Tensor | slice = slice(None)) -> Tensor:
        """Booleans [row, class]"""
        return self.target.marks(self.targets[rows], self.class_count)

    def outputs(self, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """[row, class]: what ridge regression aims at."""
        return self.target.aims(self.marks(rows))

    @property
    def view_weight(self) -> float:
        """Beside an image's weight of 1. The views are bounded in number, so it grows with the labels."""
        return float(np.clip(len(self) / _LABELS_PER_WEIGHT, *_VIEW_WEIGHTS))

    def with_views(self) -> tuple[Tensor, np.ndarray, Tensor]:
        """The embeddings of the images and then of their views, the image that each shows, and its weight."""
        views = self.views
        weights = torch.cat([torch.ones(len(self)), torch.full((len(views),), self.view_weight)])
        return torch.cat([self.unit, views.features]), np.concatenate([np.arange(len(self)), views.rows]), weights

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Ridge regression's rows, each ending in a constant, and their outputs. The views come last, weighted.

        Where only some images have views, those would count several times over. So a view's row is taken less its
        image's, which asks only that the change should not move the answer.
        """
        for first in range(0, len(self), chunks.ROWS):
            rows = np.arange(first, min(len(self), first + chunks.ROWS))
            yield with_constant(self.unit[rows]), self.outputs(rows)
        views = self.views
        if len(views):
            _, changes, counts = np.unique(views.changes, return_inverse=True, return_counts=True)
            share_with_views = torch.from_numpy(counts[changes] / len(self)).to(self.unit)[:, None]
            points = with_constant(views.features) - (1 - share_with_views) * with_constant(self.unit[views.rows])
            root = self.view_weight**0.5
            yield root * points, root * share_with_views * self.outputs(views.rows)


def times(unit: Tensor, mapping: Tensor) -> Tensor:
    """For more rows than memory may hold."""
    product = chunks.empty(len(unit), mapping.shape[1])
    for chunk, part in zip(product.split(chunks.ROWS), unit.split(chunks.ROWS), strict=True):
        chunk.copy_(part @ mapping)
    return product


def with_constant(unit: Tensor) -> Tensor:
    return pad(unit, (0, 1), value=1)
