"""Moving a saved classifier to a new site, where it is only a rough guess.

The constants were chosen on made-up laboratories: training images under strong, combined changes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from augwise.classifiers.cross_validation import USUAL_BLEND
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.prior import FEWEST_TO_VALIDATE, Prior, spread_of
from augwise.classifiers.regression import MOST_FOR_CHOOSING, losses_at_best_sharpness
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.targets import Target
from augwise.classifiers.training_set import TrainingSet
from augwise.data.imageset import evenly_spaced
from augwise.numerics import left_out_errors, ridge

_LOGIT_SCALE = float(USUAL_BLEND[0])  # logits are about this many times the outputs of ridge regression
_TRUSTS = torch.tensor([0.0, 0.5, 1.0, 1.5])  # factors on the saved classifier's outputs
_PENALTIES = torch.tensor([0.1, 0.4, 1.6])
_EVIDENCE = 0.25  # of a label in the choice among those, since leave-one-out losses are not independent
_OUTPUT_WEIGHT = 0.5  # of the saved outputs as features, beside the embedding's 1. It lets classes trade places.
_INTERCEPT_WEIGHT = 0.1  # small, or the commonest class would swallow those with one label

_EM_STEPS = 30
# The move is believed if it makes each image this much likelier, in nats. Unchanged folders gain less.
_LEAST_GAIN = 0.3
# Added to each class's count, so that no class is lost for good in an early step.
_PSEUDO_COUNT = 0.5
# The classes lie at least this share of the logits' spread apart, or the Gaussians could merge into one.
_LEAST_SEPARATION = 0.5


class _Rows(NamedTuple):
    """Of a ridge regression."""

    unit: Tensor
    marks: Tensor
    weights: Tensor


def moved_to(prior: Prior, metric: NeighbourMetric) -> LinearProbe:
    """About the same logits, for embeddings that have the `metric`'s centre."""
    features = metric.sampled_features
    lengths = [(features - centre).norm(dim=1).mean() for centre in (metric.mean, prior.mean)]
    if metric.length and prior.length:
        lengths = [torch.tensor(metric.length), torch.tensor(prior.length)]
    weight = prior.probe.weight * lengths[0] / lengths[1].clamp(min=1e-12)
    return LinearProbe(weight, (prior.logits(features) - metric.sample @ weight).mean(dim=0))


class NewSite:
    """`metric` is that of its images."""

    def __init__(self, prior: Prior, metric: NeighbourMetric) -> None:
        self._prior, self._metric = prior, metric

    @cached_property
    def guess(self) -> Prior:
        """Without labels: the same logits from the new centre, less the push that the site gives them."""
        prior, metric = self._prior, self._metric
        same, unit = moved_to(prior, metric), metric.sample
        weight, bias = same.weight, same.bias - logit_offsets(prior.target, same.logits(unit))
        if prior.target.exclusive:
            weight, bias = weight - weight.mean(dim=1, keepdim=True), bias - bias.mean()
        moved = replace(prior, mean=metric.mean, probe=LinearProbe(weight, bias), spread=spread_of(unit))
        return replace(moved, label_count=FEWEST_TO_VALIDATE, evidence=None)

    def learn(self, training: TrainingSet) -> LinearProbe:
        """Ridge regression on what the guess gets wrong, with every class counting alike."""
        guess = self.guess.widened(training.class_count)
        guess = LinearProbe(guess.weight / _LOGIT_SCALE, guess.bias / _LOGIT_SCALE)
        unit, rows, weights = training.with_views()
        even = _even_weights(training.strata)
        labelled = _Rows(unit, training.marks(rows), weights * even[rows])
        penalty, trust = self._settings(training, guess, even)

        def solve(*parts: _Rows) -> LinearProbe:
            unit, marks, weights = map(torch.cat, zip(*parts, strict=True))
            aims = training.target.aims(marks) - trust * guess.logits(unit)
            found = ridge(self._mapped(unit), aims, penalty, weights)
            weight, bias = self._mapping @ found[:-1], _INTERCEPT_WEIGHT**0.5 * found[-1]
            return LinearProbe(trust * guess.weight + weight, trust * guess.bias + bias)

        plain = solve(labelled)
        lacking = training.counts == 0
        if not lacking[: len(self._prior.classes)].any():
            return plain
        # Stand-ins keep the classes without a label.
        stand_ins, old_share = self._stand_ins(training, even, lacking)
        discounted = stand_ins._replace(weights=stand_ins.weights * self._credibility(training))
        target, own = training.target, self._metric.sample[:MOST_FOR_CHOOSING]
        taken = (target.marks(target.answers(solve(labelled, discounted).logits(own)), len(lacking)) & lacking).any(
            dim=1
        )
        if taken.float().mean() >= old_share / 2:
            return solve(labelled, stand_ins)
        # They are rare here, or absent. The site's other images, weighing as the labels do, stop them from spreading.
        answers = target.answers(plain.logits(own[~taken]))
        weights = _even_weights(target.strata(answers)) * len(training) / len(answers)
        return solve(labelled, discounted, _Rows(own[~taken], target.marks(answers, len(lacking)), weights))

    @cached_property
    def _mapping(self) -> Tensor:
        metric, weight = self._metric, self.guess.probe.weight
        spread = (metric.sample @ weight).var(dim=0, correction=0).sum().sqrt().clamp(min=1e-6)
        return torch.cat([metric.maps(metric.given_weights)[0], _OUTPUT_WEIGHT**0.5 * weight / spread], dim=1)

    def _mapped(self, unit: Tensor) -> Tensor:
        return pad(unit @ self._mapping, (0, 1), value=_INTERCEPT_WEIGHT**0.5)

    def _settings(self, training: TrainingSet, guess: LinearProbe, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The penalty and the trust in the guess: means, weighted by how well they predict labels that are left out."""
        rows = evenly_spaced(np.arange(len(training)), MOST_FOR_CHOOSING)
        few = training[rows]
        points, outputs = self._mapped(few.unit), few.outputs()
        both = torch.cat([outputs, guess.logits(few.unit)], dim=1)
        losses = torch.empty(len(_PENALTIES), len(_TRUSTS))
        for row, penalty in enumerate(_PENALTIES):
            own, old = left_out_errors(points @ points.T, both, penalty / weights[rows], few.groups).chunk(2, dim=1)
            for column, trust in enumerate(_TRUSTS):
                predicted = outputs - own + trust * old
                losses[row, column] = losses_at_best_sharpness(few.target, predicted, few.marks()).sum()
        shares = (-_EVIDENCE * losses).flatten().softmax(dim=0).view(losses.shape)
        return (shares.sum(dim=1) @ _PENALTIES.log()).exp(), shares.sum(dim=0) @ _TRUSTS

    def _stand_ins(self, training: TrainingSet, weights: Tensor, lacking: Tensor) -> tuple[_Rows, float]:
        """For the old images of the `lacking` classes, moved as the labelled classes have; and their share."""
        prior, target = self._prior, training.target
        points, probabilities = prior.rehearsed
        marks = target.marks(target.widened(target.decide(probabilities), len(lacking)), len(lacking))
        # Where an old image with each label would lie.
        expected = training.marks().float() @ ridge(marks.float(), points, 1.0)
        shift = weights @ (training.unit - expected) / weights.sum()

        own = (marks & lacking).any(dim=1)
        company = (marks[own] & lacking).float() @ marks[own].sum(dim=0).float()
        of_class = len(training) / len(np.unique(training.strata))
        return _Rows(points[own] + shift, marks[own], of_class / company), float(own.float().mean())

    def _credibility(self, training: TrainingSet) -> float:
        """Of what was known at the old site, by how much of its accuracy the guess keeps on the new labels."""
        target, evidence = training.target, self._prior.evidence
        answers = target.widened(target.answers(self.guess.probe.logits(training.unit)), training.class_count)
        here = float(target.score(answers, training.targets).double().mean())
        before = 1.0 if evidence is None else float(Outcomes(evidence).right.double().mean())
        return (here / before) ** 2 if here < before else 1.0


def _even_weights(strata: np.ndarray) -> Tensor:
    """[image], 1 on average, so that every class counts alike."""
    weights = 1 / torch.from_numpy(np.bincount(strata)[strata]).float()
    return weights / weights.mean()


class _Mixture(NamedTuple):
    offsets: Tensor
    log_likelihood: float


def logit_offsets(target: Target, logits: Tensor) -> Tensor:
    """[class]: what to subtract from `logits` [image, class]. It is zero unless they have clearly moved.

    Subtracting their mean would take other class shares for a push. So the logits are fitted by a mixture with one
    Gaussian for each class, in which the shares are free and all Gaussians have moved together.
    """
    if target.exclusive:
        return _class_offsets(logits)
    # A finding is a choice between two classes.
    pairs = [_class_offsets(torch.stack([column, -column], dim=1) / 2) for column in logits.T]
    return torch.stack([present - absent for present, absent in pairs])


def _class_offsets(logits: Tensor) -> Tensor:
    logits = (logits - logits.mean(dim=1, keepdim=True)).double()
    none = torch.zeros_like(logits[0])
    unmoved = _fit_mixture(logits, none, may_move=False)
    candidates = [_fit_mixture(logits, start, may_move=True) for start in (none, logits.mean(dim=0))]
    moved = max(candidates, key=lambda mixture: mixture.log_likelihood)
    return (moved.offsets if moved.log_likelihood - unmoved.log_likelihood > _LEAST_GAIN else none).float()


def _fit_mixture(logits: Tensor, offsets: Tensor, may_move: bool) -> _Mixture:
    """By expectation maximisation. An image of a class has the `offsets`, and a lead in that class's own logit."""
    images, classes = logits.shape
    chances = (logits - offsets).softmax(dim=1)
    log_joint = chances.log()
    for _ in range(_EM_STEPS):
        shares = chances.mean(dim=0)
        if may_move:
            covariance = ((logits - logits.mean(dim=0)) * (chances - shares)).sum() / images
            lead = covariance / (1 - shares.square().sum() + 1e-9)
            lead = lead.clamp(min=_LEAST_SEPARATION * logits.std(dim=0).mean())
            offsets = logits.mean(dim=0) - lead * (shares - 1 / classes)
        else:
            lead = (logits * chances).sum() / (images * (1 - 1 / classes))

        left = logits - offsets
        squares = left.square().sum(dim=1, keepdim=True) - 2 * lead * left + lead**2 * (1 - 1 / classes)
        variance = (chances * squares).sum() / (images * (classes - 1)) + 1e-9
        prior = (images * shares + _PSEUDO_COUNT) / (images + classes * _PSEUDO_COUNT)
        log_joint = prior.log() - squares / (2 * variance) - (classes - 1) / 2 * variance.log()
        chances = log_joint.softmax(dim=1)
    return _Mixture(offsets, float(log_joint.logsumexp(dim=1).mean()))
