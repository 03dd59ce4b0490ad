"""Multiple-instance learning: where only groups have labels, find the few images that show each group's class.

As in mi-SVM (Andrews et al. 2002), a regression and the choice of these witnesses take turns. A group's witnesses are
chosen by a regression that never saw that group, so that a first wrong choice does not confirm itself.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import assign_folds, splits_of
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.pooling import MEAN, TELLING_SHARES, Members, Rule, calibrated_losses, members_of
from augwise.classifiers.regression import clear_gain
from augwise.classifiers.training_set import TrainingSet, times, with_constant
from augwise.data.splits import folds

_ROUNDS = 4
_FOLDS = 10
_PENALTY = 3.0  # far more than for true labels, since at first most are wrong


class _Ridge:
    """On fixed images and changing aims, so that its equations are factorised once."""

    def __init__(self, metric: NeighbourMetric, training: TrainingSet) -> None:
        self._mapping = metric.maps(metric.given_weights)[0]
        groups = training.group_numbers
        self._rows = members_of(folds(training.strata, groups, min(_FOLDS, groups.max() + 1)))
        self._points = [self.points(training.unit[rows]) for rows in self._rows]
        grams = torch.stack([points.T @ points for points in self._points])
        whole = grams.sum(dim=0) + _PENALTY * torch.eye(grams.shape[1])
        self._factors = torch.linalg.cholesky(torch.cat([whole - grams, whole[None]]))

    def points(self, unit: Tensor) -> Tensor:
        return with_constant(times(unit, self._mapping))

    def _moments(self, aims: Tensor) -> Tensor:
        return torch.stack([points.T @ aims[rows] for points, rows in zip(self._points, self._rows, strict=True)])

    def weight(self, aims: Tensor) -> Tensor:
        return torch.cholesky_solve(self._moments(aims).sum(dim=0), self._factors[-1])

    def left_out(self, aims: Tensor) -> Tensor:
        """[image, class], each by a regression without its group."""
        moments = self._moments(aims)
        weights = torch.cholesky_solve(moments.sum(dim=0) - moments, self._factors[:-1])
        outputs = torch.zeros_like(aims)
        for rows, points, weight in zip(self._rows, self._points, weights, strict=True):
            outputs[rows] = points @ weight
        return outputs


def with_highest(training: TrainingSet, members: Members, rule: Rule, logits: Tensor) -> TrainingSet:
    """From labels that are those of the groups: only the rule's share of each keeps them, by the highest `logits`."""
    marks = _shown(training, rule)
    counts = torch.stack([marks[own].any(dim=0) * rule.count(len(own)) for own in members])
    return _marked(training, rule, _highest(rule.scores(logits), members, counts))


def with_witnesses(metric: NeighbourMetric, rule: Rule, training: TrainingSet) -> TrainingSet:
    """Each group keeps as many images of each class as it has. Which ones is found anew, from these groups alone."""
    return _search(_Ridge(metric, training), rule, training)


def choose_rule(metric: NeighbourMetric, training: TrainingSet, members: Members) -> Rule:
    """The one that answers best for groups that had no part in finding its witnesses.

    It is the mean if most images show their group's class, or if witnesses are not clearly better than guessing.
    """
    backgrounds = list(range(training.class_count)) if training.target.exclusive else [None]
    rules = [MEAN, *(Rule(share, background) for share in TELLING_SHARES for background in backgrounds)]
    blank = torch.zeros(len(training), training.class_count)
    starts = [with_highest(training, members, rule, blank).targets for rule in rules]
    outputs = torch.zeros(len(rules), *blank.shape)
    for _, held, kept in splits_of(assign_folds(training.strata, training.groups, repeats=1)):
        others = training[kept]
        ridge = _Ridge(metric, others)
        points = ridge.points(training.unit[held])
        for rule, start, own in zip(rules, starts, outputs, strict=True):
            learnt = others if rule == MEAN else _search(ridge, rule, replace(others, targets=start[kept]))
            own[held] = points @ ridge.weight(learnt.outputs())

    target, truth = training.target, training.targets[[own[0] for own in members]]
    wrong_by_guessing = len(training) - training.targets.unique(dim=0, return_counts=True)[1].max()
    if 2 * (~target.score(target.answers(outputs[0]), training.targets)).sum() < wrong_by_guessing:
        return MEAN
    pooled = (rule.pooled(own, members) for rule, own in zip(rules, outputs, strict=True))
    losses = torch.stack([calibrated_losses(target, each, truth) for each in pooled])
    best = int(losses.sum(dim=1).argmin())
    guessing = calibrated_losses(target, blank[: len(members)], truth)
    return rules[best] if clear_gain(guessing - losses[best], np.arange(len(members))) > 0 else MEAN


def _search(ridge: _Ridge, rule: Rule, training: TrainingSet) -> TrainingSet:
    members = members_of(training.group_numbers)
    marks = _shown(training, rule)
    counts = torch.stack([marks[own].sum(dim=0) for own in members])
    found = _marked(training, rule, (counts > 0)[training.group_numbers])  # at first, all of a group's images
    for _ in range(_ROUNDS):
        found = _marked(training, rule, _highest(rule.scores(ridge.left_out(found.outputs())), members, counts))
    return found


def _shown(training: TrainingSet, rule: Rule) -> Tensor:
    """Booleans [image, class], in which the background is no class."""
    return training.marks() & torch.tensor([place != rule.background for place in range(training.class_count)])


def _highest(scores: Tensor, members: Members, counts: Tensor) -> Tensor:
    """Booleans [image, class]: it is among the `counts` [group, class] highest of its group."""
    chosen = torch.zeros_like(scores, dtype=torch.bool)
    for own, count in zip(members, counts, strict=True):
        if count.any():
            chosen[own] = scores[own].argsort(dim=0, descending=True, stable=True).argsort(dim=0) < count
    return chosen


def _marked(training: TrainingSet, rule: Rule, marks: Tensor) -> TrainingSet:
    if not training.target.exclusive:
        return replace(training, targets=marks)
    return replace(training, targets=marks.int().argmax(dim=1).where(marks.any(dim=1), rule.background or 0))
