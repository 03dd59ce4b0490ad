"""What a saved classifier knows, and how new labels change it without the old images.

Stand-ins take the place of those images: points that spread as they did, and that get the logits which they got.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from augwise.classifiers.evidence import Evidence
from augwise.classifiers.linear import LinearProbe, minimise
from augwise.classifiers.targets import Target
from augwise.classifiers.training_set import TrainingSet, with_constant
from augwise.embeddings import chunks
from augwise.numerics import leading_axes, ridge

FEWEST_TO_VALIDATE = 10  # fewer labels cannot say how accurate a classifier is
# The spread keeps this many axes at most, and has this many images for each, so that no axis is one image's own.
_MOST_AXES = 64
_IMAGES_PER_AXIS = 4
_FEWEST_STAND_INS = 1000
_STAND_INS_PER_CLASS = 5
_WEIGHT_VARIANCE = 100.0  # of the change in a weight, before any label is seen


@dataclass(frozen=True)
class Prior:
    target: Target
    classes: list[str]
    mean: Tensor
    probe: LinearProbe  # on embeddings that are centred on `mean` and of unit length
    spread: Tensor | None  # see `spread_of`
    label_count: int
    evidence: Evidence | None = None

    def logits(self, features: Tensor) -> Tensor:
        return self.probe.logits(normalize(features - self.mean))

    def answers(self, features: Tensor, rows: np.ndarray) -> Tensor:
        parts = torch.from_numpy(rows).split(chunks.ROWS)
        return torch.cat([self.target.answers(self.logits(features[part])) for part in parts])

    def widened(self, class_count: int) -> LinearProbe:
        """Further classes start from the weights of no class at all."""
        added = (0, class_count - len(self.classes))
        return LinearProbe(pad(self.probe.weight, added), pad(self.probe.bias, added))

    def stand_ins(self, logits: Tensor, seed: int) -> Tensor:
        """[image, feature]: draws from a Gaussian of the old `spread`, each on condition that it has these `logits`."""
        draws = self._draws(len(logits), seed)
        return draws + (logits - self.probe.logits(draws)) @ self._from_logits

    def _draws(self, count: int, seed: int) -> Tensor:
        spread = torch.zeros(0, len(self.mean)) if self.spread is None else self.spread
        random = torch.Generator().manual_seed(seed)
        axes, features = spread.shape
        rest = ((1 - spread.square().sum()).clamp(min=0) / features).sqrt()
        return torch.randn(count, axes, generator=random) @ spread + rest * torch.randn(
            count, features, generator=random
        )

    @property
    def _enough(self) -> int:
        return max(_FEWEST_STAND_INS, _STAND_INS_PER_CLASS * len(self.classes))

    @cached_property
    def _from_logits(self) -> Tensor:
        """[class, feature]: how the images differ that differ in a logit."""
        draws = self._draws(self._enough, seed=0)
        logits = draws @ self.probe.weight
        return ridge(logits, draws, 1e-2 * logits.square().sum(dim=0).mean().clamp(min=1e-6))

    @cached_property
    def rehearsed(self) -> tuple[Tensor, Tensor]:
        """Stand-ins, and the probabilities that they must keep."""
        if self.evidence is None:
            points = self._draws(self._enough, seed=1)
        else:
            known = torch.cat([self.evidence.logits[:, 0], self.evidence.pool])
            points = self.stand_ins(known[np.linspace(0, len(known) - 1, self._enough).round().astype(int)], seed=1)
        return points, self.target.probabilities(self.probe.logits(points))

    def amended(self, training: TrainingSet) -> LinearProbe:
        """For the same site: logistic regression on the labels, and on stand-ins that weigh as the old ones did."""
        target, old = self.target, self.widened(training.class_count)
        if not len(training):
            return old
        unit, rows, weights = training.with_views()
        stand_ins, kept = self.rehearsed
        # However many labels one class brings, each of the old classes weighs as much.
        old_weight = max(self.label_count, len(self.classes) * int(training.counts.max()) - len(training))
        # However few labels a new class brings, it weighs as much as an old one.
        added = training.marks(rows)[:, len(self.classes) :]
        boost = old_weight / len(self.classes) / training.counts[len(self.classes) :].clamp(min=1)
        weights = weights * pad(added * boost, (0, 1), value=1).amax(dim=1)
        points = torch.cat([unit, stand_ins])
        aims = torch.cat([training.marks(rows), pad(kept, (0, training.class_count - len(self.classes)))])
        weights = torch.cat([weights, torch.full((len(stand_ins),), old_weight / len(stand_ins))])
        before, points = old.logits(points), with_constant(points)

        def loss_and_gradient(change: Tensor) -> tuple[Tensor, Tensor]:
            logits = before + points @ change.T
            errors = weights[:, None] * (target.probabilities(logits) - aims)
            loss = weights @ target.loss(logits, aims) + change.square().sum() / (2 * _WEIGHT_VARIANCE)
            return loss, errors.T @ points + change / _WEIGHT_VARIANCE

        curvature = weights @ points.square() / training.class_count + 1 / _WEIGHT_VARIANCE
        change = minimise(loss_and_gradient, curvature.rsqrt().expand(training.class_count, -1))
        return LinearProbe(old.weight + change[:, :-1].T, old.bias + change[:, -1])


def spread_of(unit: Tensor) -> Tensor:
    """[axis, feature]: the main axes of embeddings of unit length, each as long as their root mean square along it."""
    count = min(_MOST_AXES, len(unit) // _IMAGES_PER_AXIS, unit.shape[1] - 1)
    if count == 0:
        return unit[:0]
    lengths, axes = leading_axes(unit, count)
    return (axes * lengths).T / len(unit) ** 0.5
