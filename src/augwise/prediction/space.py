"""What the images say without any label: their centre, and the directions in which neighbours agree."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from augwise.data.imageset import ImageSet
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder

_MOST_SAMPLED, _NEIGHBOURS, _CLOSEST, _ROUNDS = 3000, 10, 5, 2
# The weight of an image's neighbours beside its own, and the ridge under which they are predicted from it.
_NEIGHBOUR_WEIGHT, _SMOOTHING_PENALTY = 2.0, 0.03

Weights = tuple[float, ...]  # a factor for each part of a joined encoder


def own_test(images: ImageSet) -> np.ndarray:
    """The user's test split, which is only ever scored. One that augwise held out is learnt from like any other."""
    return images.indices() if images.held_out else images.indices("test")


class Space:
    """Embeddings are centred and scaled to unit length. Every map of them is linear, so a classifier can absorb it.

    Only the images `usable` are learnt from. `basis` is the encoder's own map for few labels, if it has one.
    """

    def __init__(
        self,
        features: Tensor,
        usable: np.ndarray | None = None,
        group_ids: np.ndarray | None = None,
        parts: Sequence[tuple[str, int]] = (),
        basis: Tensor | None = None,
    ) -> None:
        usable = np.arange(len(features)) if usable is None else usable
        sums = [features[rows].sum(dim=0) for rows in torch.from_numpy(usable).split(chunks.ROWS)]
        self.mean = torch.stack(sums).sum(dim=0) / len(usable)
        self.parts, self._basis = list(parts) or [("all", features.shape[1])], basis
        sample = np.random.RandomState(0).permutation(usable)[:_MOST_SAMPLED]
        self._sample = self.unit(features[sample])
        self._groups = torch.from_numpy(sample if group_ids is None else group_ids[sample])
        self._maps: dict[Weights, list[Tensor]] = {}

    @classmethod
    def of_images(cls, embedder: Embedder, parts: Sequence[tuple[str, int]]) -> Space:
        """Without the user's own test split."""
        images = embedder.images
        usable = np.setdiff1d(np.arange(len(images)), own_test(images))
        return cls(embedder.features, usable if len(usable) else None, images.group_ids, parts, embedder.recorrelation)

    @property
    def given_weights(self) -> Weights:
        return (1.0,) * len(self.parts)

    def unit(self, features: Tensor) -> Tensor:
        return normalize(features - self.mean)

    def scale(self, weights: Weights) -> Tensor:
        """[feature]: it weighs the parts anew, and keeps the mean length."""
        scale = torch.tensor(weights).repeat_interleave(torch.tensor([dim for _, dim in self.parts]))
        return scale / _typical_length(self._sample * scale)

    def maps(self, weights: Weights) -> list[Tensor]:
        """[feature, feature] each: other ways to measure the distance between images. The neighbours' is first."""
        if weights not in self._maps:
            scale = self.scale(weights)
            found = [_neighbour_map(self._sample * scale, self._groups), *filter(torch.is_tensor, [self._basis])]
            scaled = [scale[:, None] * each for each in found]
            self._maps[weights] = [each / _typical_length(self._sample @ each) for each in scaled]
        return self._maps[weights]


def _neighbour_map(points: Tensor, groups: Tensor) -> Tensor:
    """Neighbours mostly share a class, so what differs between them is shrunk, and what they share is stretched.

    Each round finds better neighbours under the map of the last.
    """
    count, identity = min(_NEIGHBOURS, len(points) // _NEIGHBOURS), torch.eye(points.shape[1])
    found, gram = identity, points.T @ points
    if count == 0 or gram.trace() == 0:
        return found
    for _ in range(_ROUNDS):
        neighbours = _neighbours(normalize(points @ found), groups, count)
        # The scatter of the differences between neighbours, without forming each difference.
        closest = neighbours[:, :_CLOSEST]
        uses = closest.flatten().bincount(minlength=len(points)) / closest.shape[1]
        cross = points.T @ _mean_of(points, closest)
        scatter = gram + (points * uses[:, None]).T @ points - cross - cross.T
        floor = scatter.diag().mean().clamp(min=1e-3 * gram.diag().mean())
        whitening = torch.linalg.solve_triangular(
            torch.linalg.cholesky(scatter + floor * identity), identity, upper=False
        )
        white = points @ whitening.T
        spread = white.T @ white
        spread += _SMOOTHING_PENALTY * spread.diag().mean() * identity
        smoothing = torch.linalg.solve(spread, white.T @ _mean_of(white, neighbours))
        found = whitening.T @ (identity + _NEIGHBOUR_WEIGHT * smoothing)
    return found


def _neighbours(unit: Tensor, groups: Tensor, count: int) -> Tensor:
    """[image, count]. Those of an image's own group would teach the patient or the scene, not the class."""
    return (unit @ unit.T).masked_fill_(groups[:, None] == groups, -2).topk(count).indices


def _mean_of(points: Tensor, rows: Tensor) -> Tensor:
    return embedding_bag(rows, points, mode="mean")


def _typical_length(points: Tensor) -> Tensor:
    return points.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
