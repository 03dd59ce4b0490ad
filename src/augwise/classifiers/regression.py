"""The two linear models: ridge regression, which needs fewer labels, and logistic regression.

Whatever is chosen from labels here is chosen again inside each fold, so cross-validation is not flattered by it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.linear import LinearProbe, LogisticProblem
from augwise.classifiers.metric import NeighbourMetric, PartWeights
from augwise.classifiers.targets import Target
from augwise.classifiers.training_set import TrainingSet, times
from augwise.numerics import left_out_errors, ridge, ridge_from_moments

PENALTIES = (0.03, 0.1, 0.3, 1.0)  # of ridge regression, on embeddings of unit length
USUAL_PENALTY = 0.2  # where something else is being chosen
_LOGISTIC_C = 30.0  # the inverse of its penalty, as in scikit-learn
MOST_FOR_CHOOSING = 600  # labels: leaving one out costs the cube of their number
_LABELS_PER_CLASS = 10  # of those, so that an image that is left out still has company
_EVIDENCE = 0.5  # a label counts as this much in a choice, since leave-one-out losses are not independent
_LEAST_SHARE = 0.01  # a map with less of the evidence is not worth solving for
_PART_FACTORS = (0.0, 0.5, 2.0)  # other weights for a joined encoder's later parts
_CLEARLY = 2.0  # standard errors by which a choice must beat the default


def fit_regressions(metric: NeighbourMetric, with_logistic: bool, training: TrainingSet) -> LinearProbe:
    """As one probe: the outputs of ridge regression, then those of logistic regression."""
    weights = choose_part_weights(metric, training)
    probes = [fit_ridge(metric, training, weights)]
    if with_logistic:
        probes.append(fit_logistic(metric, training, weights))
    return LinearProbe(torch.cat([each.weight for each in probes], 1), torch.cat([each.bias for each in probes]))


def fit_ridge(metric: NeighbourMetric, training: TrainingSet, weights: PartWeights) -> LinearProbe:
    """A mean over the metric's maps, each weighted by how well it predicts labels that are left out."""
    maps = metric.maps(weights)
    few = enough_to_choose_by(training)
    losses = torch.stack([left_out_losses(few, few.through(each).unit, PENALTIES).sum(dim=1) for each in maps])
    shares = (-_EVIDENCE * losses).flatten().softmax(dim=0).view(len(maps), len(PENALTIES))

    weight = torch.zeros(training.unit.shape[1], training.class_count)
    bias = torch.zeros(training.class_count)
    for mapping, by_penalty in zip(maps, shares, strict=True):
        share = by_penalty.sum()
        if share > _LEAST_SHARE:
            penalty = (by_penalty @ torch.tensor(PENALTIES).log() / share).exp()
            probe = solve_ridge(training, mapping, float(penalty))
            weight += share * probe.weight
            bias += share * probe.bias
    return LinearProbe(weight, bias)


def solve_ridge(training: TrainingSet, mapping: Tensor, penalty: float) -> LinearProbe:
    """On `unit @ mapping` and a constant, of the images and their views."""
    batches = training.through(mapping).batches()
    columns = mapping.shape[1] + 1
    if len(training) + len(training.views) < columns:  # then the dual problem is the smaller
        points, outputs = map(torch.cat, zip(*batches, strict=True))
        solution = ridge(points, outputs, penalty)
    else:
        gram = torch.zeros(columns, columns)
        moments = torch.zeros(columns, training.class_count)
        for points, outputs in batches:
            gram.addmm_(points.T, points)
            moments.addmm_(points.T, outputs)
        solution = ridge_from_moments(gram, moments, penalty)
    return LinearProbe(mapping @ solution[:-1], solution[-1])


def fit_logistic(metric: NeighbourMetric, training: TrainingSet, weights: PartWeights) -> LinearProbe:
    """The directions in which views move their images are shrunk, by as much as ridge regression penalises them."""
    mapping = metric.scale(weights).diag() if weights != metric.given_weights else None
    views = training.views
    if len(views):
        mapping = torch.eye(views.features.shape[1]) if mapping is None else mapping
        moves = (views.features - training.unit[views.rows]) @ mapping
        penalty = torch.eye(len(mapping)) + training.view_weight / USUAL_PENALTY * moves.T @ moves
        mapping = torch.linalg.solve_triangular(torch.linalg.cholesky(penalty), mapping.T, upper=False).T
    points = training.unit if mapping is None else times(training.unit, mapping)
    problem = LogisticProblem(points, training.targets, training.class_count, standardise=False, target=training.target)
    probe = problem.solve(1 / (_LOGISTIC_C * len(training)))
    return probe if mapping is None else LinearProbe(mapping @ probe.weight, probe.bias)


def choose_part_weights(metric: NeighbourMetric, training: TrainingSet) -> PartWeights:
    """The given ones, unless others are clearly better. The first part, the frozen model, may stand alone."""
    given = metric.given_weights
    if len(given) == 1:
        return given
    few = enough_to_choose_by(training)

    def losses(weights: PartWeights) -> Tensor:
        return left_out_losses(few, few.unit * metric.scale(weights), (USUAL_PENALTY,))[0]

    as_given = losses(given)
    candidates = [(1.0, *[factor] * (len(given) - 1)) for factor in _PART_FACTORS]
    gains = [clear_gain(as_given - losses(weights), few.group_numbers) for weights in candidates]
    return candidates[int(np.argmax(gains))] if max(gains) > 0 else given


def clear_gain(gains: Tensor, group_numbers: np.ndarray, standard_errors: float = _CLEARLY) -> float:
    """The mean of `gains` [image] if it is clearly above zero, and else zero. A group counts as one observation."""
    totals = np.bincount(group_numbers, gains.numpy())
    if len(totals) < 3:
        return 0.0
    standard_error = totals.std(ddof=1) / np.sqrt(len(totals))
    return float(gains.mean()) if totals.mean() > standard_errors * standard_error else 0.0


def enough_to_choose_by(training: TrainingSet) -> TrainingSet:
    """Where classes are many, whole ones are taken, so that each image keeps some company."""
    if len(training) <= MOST_FOR_CHOOSING:
        return training
    order = np.random.RandomState(0).permutation(len(training))
    has_no_views = ~np.isin(order, training.views.rows)
    order = order[has_no_views.argsort(kind="stable")]
    if not training.target.exclusive:
        return training[order[:MOST_FOR_CHOOSING]]
    codes = training.targets.numpy()[order]
    commonest = np.bincount(codes).argsort(kind="stable")[-MOST_FOR_CHOOSING // _LABELS_PER_CLASS :]
    few = training[order[np.isin(codes, commonest)][:MOST_FOR_CHOOSING]]
    present, targets = few.targets.unique(return_inverse=True)
    return replace(few, targets=targets, class_count=len(present))


def left_out_losses(training: TrainingSet, points: Tensor, penalties: tuple[float, ...]) -> Tensor:
    """[penalty, image]: the log loss of ridge regression on `points`, fitted without the image's group."""
    outputs = training.outputs()
    kernel = points @ points.T + 1
    losses = []
    for penalty in penalties:
        errors = left_out_errors(kernel, outputs, penalty, training.groups)
        losses.append(losses_at_best_sharpness(training.target, outputs - errors, training.marks()))
    return torch.stack(losses)


def losses_at_best_sharpness(target: Target, predicted: Tensor, marks: Tensor) -> Tensor:
    """[image]: the log loss of ridge regression's outputs, under the factor that suits them best."""
    by_sharpness = target.loss(torch.tensor(target.sharpness)[:, None, None] * predicted, marks)
    return by_sharpness[by_sharpness.sum(dim=1).argmin()]
