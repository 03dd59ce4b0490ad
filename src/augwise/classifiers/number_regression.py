"""Ridge regression for a number or a grade: a first fit, one at the old site, and one at a new site."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.link import Link
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.prior import Prior
from augwise.classifiers.regression import USUAL_PENALTY, choose_part_weights, enough_to_choose_by, solve_ridge
from augwise.classifiers.targets import Number
from augwise.classifiers.training_set import TrainingSet, with_constant
from augwise.numerics import left_out_errors, ridge

# A count can be almost free of noise, and then needs a far smaller penalty than a class does.
_PENALTIES = torch.tensor([0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0])
_PENALTY_DOUBT = 1.5  # the deviation of its logarithm from the usual one's, before any label is seen
_POWERS = (1, 2 / 3, 1 / 2, 1 / 3)
_TRUSTS = (0.0, 0.5, 1.0)  # factors on the saved classifier's outputs, at a new site
_LEAST_SHARE = 0.01  # a candidate with less of the evidence is not worth solving for


def with_best_power(metric: NeighbourMetric, training: TrainingSet) -> TrainingSet:
    """Under the link that predicts left-out values best, in their own units."""
    assert isinstance(training.target, Number)
    scale, values = training.target.link.scale, training.targets.double().numpy()
    if scale.grades or (values < 0).any():
        return training
    few = enough_to_choose_by(training)
    links = [Link.of(scale, values, power) for power in _POWERS]
    outputs = torch.stack([link.outputs(few.targets) for link in links], dim=1)
    maps = metric.maps(metric.given_weights)
    predicted = outputs - torch.cat([_left_out(few, few.unit @ mapping, outputs) for mapping in maps])
    errors = [(link.values(predicted[..., place]) - few.targets).abs() for place, link in enumerate(links)]
    best = np.argmin([float(each.mean(dim=1).min()) for each in errors])
    return replace(training, target=Number(links[best]))


def fit_number(metric: NeighbourMetric, training: TrainingSet) -> LinearProbe:
    """A mean over the metric's maps, each weighted by how well it predicts labels that are left out."""
    maps = metric.maps(choose_part_weights(metric, training))
    few = enough_to_choose_by(training)
    errors = torch.stack([_left_out(few, few.through(mapping).unit, few.outputs()) for mapping in maps])
    return _mean([(share, solve_ridge(training, maps[place], penalty)) for place, share, penalty in _weighed(errors)])


def fit_at_new_site(guess: LinearProbe, training: TrainingSet) -> LinearProbe:
    """On what the saved classifier's `guess` gets wrong. The labels say how far to trust that."""
    if len(training) < 2:
        return guess
    few = enough_to_choose_by(training)
    errors = [_left_out(few, few.unit, few.outputs() - trust * guess.logits(few.unit)) for trust in _TRUSTS]
    unit, rows, weights = training.with_views()
    probes = []
    for place, share, penalty in _weighed(torch.stack(errors)):
        start = LinearProbe(_TRUSTS[place] * guess.weight, _TRUSTS[place] * guess.bias)
        probes.append((share, _corrected(start, unit, training.outputs(rows), weights, penalty)))
    return _mean(probes)


def amended(prior: Prior, training: TrainingSet) -> LinearProbe:
    """For the same site: on the labels, and on stand-ins that weigh as the old ones did."""
    if not len(training):
        return prior.probe
    unit, rows, weights = training.with_views()
    stand_ins, kept = prior.rehearsed
    weights = torch.cat([weights, torch.full((len(stand_ins),), prior.label_count / len(stand_ins))])
    points, outputs = torch.cat([unit, stand_ins]), torch.cat([training.outputs(rows), kept])
    return _corrected(prior.probe, points, outputs, weights, USUAL_PENALTY)


def _corrected(start: LinearProbe, unit: Tensor, outputs: Tensor, weights: Tensor, penalty: float) -> LinearProbe:
    change = ridge(with_constant(unit), outputs - start.logits(unit), penalty, weights)
    return LinearProbe(start.weight + change[:-1], start.bias + change[-1])


def _left_out(training: TrainingSet, points: Tensor, outputs: Tensor) -> Tensor:
    """[penalty, image, output]: the errors of ridge regressions that each lack the image's group."""
    kernel = points @ points.T + 1
    return torch.stack([left_out_errors(kernel, outputs, penalty, training.groups) for penalty in _PENALTIES])


def _weighed(errors: Tensor) -> list[tuple[int, float, float]]:
    """From [candidate, penalty, image, 1]: the place of each that counts, its share of the evidence, and its penalty.

    This is the Gaussian likelihood, with each label counting half, since left-out errors are not independent.
    """
    losses = errors.shape[2] / 4 * errors.square().mean(dim=(2, 3)).clamp(min=1e-12).log()
    losses += ((_PENALTIES / USUAL_PENALTY).log() / _PENALTY_DOUBT).square() / 2
    shares = (-losses).flatten().softmax(dim=0).view(losses.shape)
    return [
        (place, float(own.sum()), float((own @ _PENALTIES.log() / own.sum()).exp()))
        for place, own in enumerate(shares)
        if own.sum() > _LEAST_SHARE
    ]


def _mean(probes: list[tuple[float, LinearProbe]]) -> LinearProbe:
    shares = torch.tensor([share for share, _ in probes])
    weights = torch.stack([probe.weight for _, probe in probes], dim=-1)
    biases = torch.stack([probe.bias for _, probe in probes], dim=-1)
    return LinearProbe(weights @ shares / shares.sum(), biases @ shares / shares.sum())
