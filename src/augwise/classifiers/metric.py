"""Metric learning without labels: the centre of the images, and the directions in which neighbours agree."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.classifiers.targets import own_test
from augwise.data.neighbours import nearest_others
from augwise.embeddings import chunks
from augwise.embeddings.cache import EmbeddingCache
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.whitening import mean_of_neighbours, neighbour_whitening
from augwise.models.encoder import Encoder

_MOST_SAMPLED = 3000  # images that the maps are learnt from: all pairs of them are compared
_NEIGHBOURS = 10  # an image is pulled towards the mean of so many
_CLOSEST = 5  # of those, the ones that surely share its class, so that their differences can be shrunk
_ROUNDS = 2  # the second finds better neighbours under the map of the first
_NEIGHBOUR_WEIGHT = 2.0  # of an image's neighbours, beside its own weight of 1
_SMOOTHING_PENALTY = 0.03  # of the ridge regression that predicts an image's neighbours from it

PartWeights = tuple[float, ...]  # a factor for each part of a joined encoder


class NeighbourMetric:
    """Embeddings are centred and scaled to unit length. Every map of them is linear, so a classifier can absorb it.

    It is learnt from the images `rows`, by default all. `parts` are the encoder's runs of features, and `basis` is its
    own map for few labels, if it has one. `mean` replaces the images' own centre. The maps need no label, so a
    `cache` spares every later round of labelling their cost.
    """

    def __init__(
        self,
        features: Tensor,
        rows: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        parts: Sequence[tuple[str, int]] = (),
        basis: Tensor | None = None,
        mean: Tensor | None = None,
        cache: EmbeddingCache | None = None,
    ) -> None:
        rows = np.arange(len(features)) if rows is None or not len(rows) else rows
        self.mean = mean_of(features, rows) if mean is None else mean
        self.length: float | None = None  # see `linear`
        self.parts = list(parts) or [("all", features.shape[1])]
        self._basis = basis
        self._cache = cache and cache.of_changed_images("neighbour maps")
        sample = np.random.RandomState(0).permutation(rows)[:_MOST_SAMPLED]
        self.sampled_features = features[sample]
        self.sample = self.unit(self.sampled_features)
        self._groups = None if groups is None else groups[sample]
        self._maps: dict[PartWeights, list[Tensor]] = {}

    @classmethod
    def of_images(cls, embedder: Embedder, mean: Tensor | None = None) -> NeighbourMetric:
        """Without the user's own test split."""
        images = embedder.images
        rows = np.setdiff1d(np.arange(len(images)), own_test(images))
        parts = embedder.network.parts if isinstance(embedder.network, Encoder) else ()
        return cls(embedder.features, rows, images.group_ids, parts, embedder.few_label_basis, mean, embedder.cache)

    @property
    def given_weights(self) -> PartWeights:
        return (1.0,) * len(self.parts)

    def unit(self, features: Tensor) -> Tensor:
        return centred(features, self.mean, self.length)

    @cached_property
    def linear(self) -> NeighbourMetric:
        """For a number, which often shows in how far an image lies from the centre. So all share one divisor."""
        return self.divided_by(float(_typical_length(self.sampled_features - self.mean)))

    def divided_by(self, length: float) -> NeighbourMetric:
        metric = copy.copy(self)
        metric.length, metric._maps = length, {}
        metric.sample = metric.unit(self.sampled_features)
        return metric

    def unit_rows(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """As `unit(features[rows])`, for more rows than memory may hold."""
        unit = chunks.rows_of(features, rows)
        for part in unit.split(chunks.ROWS):
            part.copy_(self.unit(part))
        return unit

    def scale(self, weights: PartWeights) -> Tensor:
        """[feature]: it weighs the parts anew, and keeps the mean length."""
        lengths = torch.tensor([dim for _, dim in self.parts])
        scale = torch.tensor(weights).repeat_interleave(lengths)
        return scale / _typical_length(self.sample * scale)

    def maps(self, weights: PartWeights) -> list[Tensor]:
        """[feature, feature] each: ways to measure the distance between images, the neighbours' first."""
        if weights not in self._maps:
            scale = self.scale(weights)
            found = [self._cached_neighbour_map(self.sample * scale)]
            if self._basis is not None:
                found.append(self._basis)
            scaled = [scale[:, None] * each for each in found]
            self._maps[weights] = [each / _typical_length(self.sample @ each) for each in scaled] + [scale.diag()]
        return self._maps[weights]

    def _cached_neighbour_map(self, points: Tensor) -> Tensor:
        """Each row of the map is cached like an embedding, under a key that follows from the points."""
        if self._cache is None:
            return _neighbour_map(points, self._groups)
        digest = hashlib.sha256(points.numpy().tobytes())
        if self._groups is not None:
            digest.update(self._groups.tobytes())
        keys = np.frombuffer(digest.digest()[:8], np.uint64) + np.arange(points.shape[1], dtype=np.uint64)
        for places, rows in list(self._cache.read(keys)):
            return torch.from_numpy(rows[places.argsort()])
        found = _neighbour_map(points, self._groups).contiguous()
        self._cache.write(keys, found.numpy())
        return found


def centred(features: Tensor, mean: Tensor, length: float | None) -> Tensor:
    """Each divided by `length`, or else by its own."""
    return normalize(features - mean) if length is None else (features - mean) / length


def mean_of(features: Tensor, rows: np.ndarray) -> Tensor:
    sums = [features[part].sum(dim=0) for part in torch.from_numpy(rows).split(chunks.ROWS)]
    return torch.stack(sums).sum(dim=0) / len(rows)


def _neighbour_map(points: Tensor, groups: np.ndarray | None) -> Tensor:
    """Neighbours mostly share a class, so what differs between them is shrunk, and what they share is stretched."""
    count = min(_NEIGHBOURS, len(points) // _NEIGHBOURS)
    identity = torch.eye(points.shape[1])
    if count == 0 or not points.any():
        return identity
    found = identity
    for _ in range(_ROUNDS):
        neighbours = nearest_others(points @ found, count, groups)[1]
        whitening = neighbour_whitening(points, neighbours[:, :_CLOSEST])
        white = points @ whitening
        gram = white.T @ white
        gram += _SMOOTHING_PENALTY * gram.diag().mean() * identity
        smoothing = torch.linalg.solve(gram, white.T @ mean_of_neighbours(white, neighbours))
        found = whitening @ (identity + _NEIGHBOUR_WEIGHT * smoothing)
    return found


def _typical_length(points: Tensor) -> Tensor:
    return points.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
