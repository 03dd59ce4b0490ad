"""What a saved classifier knows, and how new labels change it without the old images.

Stand-ins take the place of those images: points that spread as they did, and that get the logits which they got.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from augwise.classifiers.cross_validation import USUAL_BLEND
from augwise.classifiers.evidence import Evidence
from augwise.classifiers.linear import LinearProbe, minimise
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.offsets import logit_offsets
from augwise.classifiers.regression import MOST_FOR_CHOOSING, losses_at_best_sharpness
from augwise.classifiers.targets import Target
from augwise.classifiers.training_set import TrainingSet, with_constant
from augwise.data.imageset import evenly_spaced
from augwise.numerics import leading_axes, left_out_errors, ridge

FEWEST_TO_VALIDATE = 10  # fewer labels cannot say how accurate a classifier is
_LOGIT_SCALE = float(USUAL_BLEND[0])  # logits are about this many times the outputs of ridge regression
# The spread keeps this many axes at most, and has this many images for each, so that no axis is one image's own.
_MOST_AXES = 64
_IMAGES_PER_AXIS = 4
_STAND_INS = 1000
_WEIGHT_VARIANCE = 100.0  # of the change in a weight, before any label is seen
_VIEW_WEIGHT = 0.25  # beside its image's 1

# At a new site. These were chosen on made-up laboratories: training images under strong, combined changes.
_TRUSTS = torch.tensor([0.0, 0.5, 1.0, 1.5])  # factors on the saved classifier's outputs
_PENALTIES = (0.1, 0.4, 1.6)
_EVIDENCE = 0.25  # of a label in the choice among those, since leave-one-out losses are not independent
_OUTPUT_WEIGHT = 0.5  # of the saved outputs as features, beside the embedding's 1. It lets classes trade places.
_INTERCEPT_WEIGHT = 0.1  # small, or the commonest class would swallow those with one label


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

    def widened(self, class_count: int) -> LinearProbe:
        """Further classes start from the weights of no class at all."""
        added = (0, class_count - len(self.classes))
        return LinearProbe(pad(self.probe.weight, added), pad(self.probe.bias, added))

    def stand_ins(self, logits: Tensor | None = None, seed: int = 0) -> Tensor:
        """[image, feature]: draws from a Gaussian of the old `spread`, each on condition that it has these `logits`."""
        if logits is None:
            return self._draws(_STAND_INS, seed)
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

    @cached_property
    def _from_logits(self) -> Tensor:
        """[class, feature]: how the images differ that differ in a logit."""
        draws = self._draws(_STAND_INS + 4 * len(self.classes), seed=0)
        logits = draws @ self.probe.weight
        return ridge(logits, draws, 1e-2 * logits.square().sum(dim=0).mean().clamp(min=1e-6))

    @cached_property
    def _rehearsed(self) -> tuple[Tensor, Tensor]:
        """Stand-ins, and the probabilities that they must keep."""
        logits = None
        if self.evidence is not None:
            known = torch.cat([self.evidence.logits[:, 0], self.evidence.pool])
            logits = known[np.linspace(0, len(known) - 1, _STAND_INS).round().astype(int)]
        points = self.stand_ins(logits, seed=1)
        return points, self.target.probabilities(self.probe.logits(points))

    def amended(self, training: TrainingSet) -> LinearProbe:
        """For the same site: logistic regression on the labels, and on stand-ins that weigh as the old ones did."""
        target, old = self.target, self.widened(training.class_count)
        if not len(training):
            return old
        unit, rows, weights = _with_views(training)
        stand_ins, kept = self._rehearsed
        # However many labels one class brings, each of the old classes weighs as much.
        old_weight = max(self.label_count, len(self.classes) * int(training.counts.max()) - len(training))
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

    def moved_to(self, metric: NeighbourMetric) -> Prior:
        """A rough guess for a new site: the same logits from its centre, less the push that it gives."""
        features, unit = metric.sampled_features, metric.sample
        lengths = [(features - centre).norm(dim=1).mean() for centre in (metric.mean, self.mean)]
        weight = self.probe.weight * lengths[0] / lengths[1].clamp(min=1e-12)
        bias = (self.logits(features) - unit @ weight).mean(dim=0)
        bias = bias - logit_offsets(self.target, unit @ weight + bias)
        if self.target.exclusive:
            weight, bias = weight - weight.mean(dim=1, keepdim=True), bias - bias.mean()
        probe, spread = LinearProbe(weight, bias), spread_of(unit)
        return replace(
            self, mean=metric.mean, probe=probe, spread=spread, label_count=FEWEST_TO_VALIDATE, evidence=None
        )

    def relearnt(self, origin: Prior, metric: NeighbourMetric, training: TrainingSet) -> LinearProbe:
        """For a new site: ridge regression on what the old outputs get wrong, averaged over the trust in them."""
        old = self.widened(training.class_count)
        old = LinearProbe(old.weight / _LOGIT_SCALE, old.bias / _LOGIT_SCALE)
        output_spread = (metric.sample @ self.probe.weight).var(dim=0, correction=0).sum().sqrt().clamp(min=1e-6)
        by_neighbours = metric.maps(metric.given_weights)[0]
        mapping = torch.cat([by_neighbours, _OUTPUT_WEIGHT**0.5 * self.probe.weight / output_spread], dim=1)

        def mapped(unit: Tensor) -> Tensor:
            return pad(unit @ mapping, (0, 1), value=_INTERCEPT_WEIGHT**0.5)

        unit, rows, weights = _with_views(training)
        weights = weights * _class_weights(training)[rows]
        outputs = training.outputs(rows)
        shares = _shares_of_settings(training, mapped(unit[: len(training)]), outputs, old.logits(unit), weights)
        points, old_outputs = mapped(unit), old.logits(unit)

        solution = torch.zeros(points.shape[1], training.class_count)
        for penalty, by_trust in zip(_PENALTIES, shares, strict=True):
            solution += ridge(points, by_trust.sum() * outputs - (by_trust @ _TRUSTS) * old_outputs, penalty, weights)
        trust = shares.sum(dim=0) @ _TRUSTS
        weight = trust * old.weight + mapping @ solution[:-1]
        return LinearProbe(weight, trust * old.bias + _INTERCEPT_WEIGHT**0.5 * solution[-1])


def spread_of(unit: Tensor) -> Tensor:
    """[axis, feature]: the main axes of embeddings of unit length, each as long as their root mean square along it."""
    count = min(_MOST_AXES, len(unit) // _IMAGES_PER_AXIS, unit.shape[1] - 1)
    if count == 0:
        return unit[:0]
    lengths, axes = leading_axes(unit, count)
    return (axes * lengths).T / len(unit) ** 0.5


def _shares_of_settings(
    training: TrainingSet, points: Tensor, outputs: Tensor, old_outputs: Tensor, weights: Tensor
) -> Tensor:
    """[penalty, trust], by how well each predicts labels that are left out. The first rows are the images."""
    few = evenly_spaced(np.arange(len(training)), MOST_FOR_CHOOSING)
    kernel = points[few] @ points[few].T
    groups = None if training.groups is None else training.groups[few]
    both, marks = torch.cat([outputs[few], old_outputs[few]], dim=1), training.marks(few)
    losses = torch.empty(len(_PENALTIES), len(_TRUSTS))
    for row, penalty in enumerate(_PENALTIES):
        own, old = left_out_errors(kernel, both, penalty / weights[few], groups).chunk(2, dim=1)
        for column, trust in enumerate(_TRUSTS):
            losses[row, column] = losses_at_best_sharpness(
                training.target, outputs[few] - own + trust * old, marks
            ).sum()
    return (-_EVIDENCE * losses).flatten().softmax(dim=0).view(losses.shape)


def _class_weights(training: TrainingSet) -> Tensor:
    """[image], 1 on average, so that every class counts alike."""
    classes = torch.from_numpy(training.strata)
    weights = 1 / classes.bincount()[classes]
    return weights / weights.mean()


def _with_views(training: TrainingSet) -> tuple[Tensor, np.ndarray, Tensor]:
    """The embeddings of the images and then of their views, the image that each shows, and its weight."""
    views = training.views
    weights = torch.cat([torch.ones(len(training)), torch.full((len(views),), _VIEW_WEIGHT)])
    return torch.cat([training.unit, views.features]), np.concatenate([np.arange(len(training)), views.rows]), weights
