"""Whether more labels are worth it: how the errors grow with fewer of them, and what twice as many should give."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from pydantic import BaseModel

from augwise.classifiers.cross_validation import assign_folds, cross_val_logits
from augwise.classifiers.fitting import Fit
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metrics import Bounded
from augwise.classifiers.number_regression import fit_number
from augwise.classifiers.regression import USUAL_PENALTY, solve_ridge
from augwise.classifiers.results import Expected, ExpectedNumbers
from augwise.classifiers.targets import Number
from augwise.classifiers.training_set import TrainingSet

_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
_FEWEST_LABELS = 5  # of a point of the curve
_MOST_LABELS = 5000  # with more, drawing the curve would take longer than the fit
# Twice the labels usually leave this much of the error. It counts as much as the user's own curve, which is noisy.
_USUAL_FACTOR = 0.9


class LearningCurve(BaseModel):
    """Its figures are accuracies, or for a number or a grade mean absolute errors."""

    labels: list[int]  # the last is how many there are
    scores: list[float]  # with so many
    twice: Bounded  # to expect from twice as many, with its 95% interval


def learning_curve(fit: Fit, expected: Expected | ExpectedNumbers) -> LearningCurve | None:
    """Of a first fit. It ends at the `expected` figure. There is none from very few labels, or very many."""
    training = fit.training[np.flatnonzero(np.isin(fit.rows, fit.held_out_rows))].under([])
    shares = [share for share in _SHARES if share * len(training) >= _FEWEST_LABELS]
    if len(shares) < 2 or len(fit.training) > _MOST_LABELS:
        return None
    learner: Callable[[TrainingSet], LinearProbe] = partial(fit_number, fit.metric)
    if isinstance(expected, Expected):
        learner = partial(solve_ridge, mapping=fit.metric.maps(fit.metric.given_weights)[0], penalty=USUAL_PENALTY)
    errors = np.array([_error_with(share, learner, training) for share in shares])
    factors = errors / errors[-1]

    # The last two doublings say what the next will do.
    own = min(1.0, factors[-3:][0] ** (-1 / (len(factors[-3:]) - 1)))
    factor = (own * _USUAL_FACTOR) ** 0.5
    # The interval allows for half the gain, and for half as much again.
    reach = factor ** np.array([1, 1.5, 0.5])
    if isinstance(expected, ExpectedNumbers):
        scores = expected.error * factors
        value, low, high = reach * [expected.error, expected.low, expected.high]
    else:
        scores = (1 - (1 - expected.accuracy) * factors).clip(min=0)
        value, high, low = 1 - reach * [1 - expected.accuracy, 1 - expected.high, 1 - expected.low]
    labels = [round(share * len(fit.training)) for share in shares]
    return LearningCurve(labels=labels, scores=scores.tolist(), twice=Bounded(value=value, low=low, high=high))


def _error_with(share: float, learner: Callable[[TrainingSet], LinearProbe], training: TrainingSet) -> float:
    """By cross-validation, in which each fold learns from a share of its labels, and so from fewer groups."""
    target, truth, random = training.target, training.targets, np.random.RandomState(0)

    def on_a_share(fold: TrainingSet) -> LinearProbe:
        groups = fold.group_numbers
        order = random.permutation(groups.max() + 1)[groups].argsort(kind="stable")
        return learner(fold[order[: max(2, round(share * len(fold)))]])

    logits, _ = cross_val_logits(on_a_share, training, training.views, assign_folds(training.strata, training.groups))
    if isinstance(target, Number):
        outputs = logits[..., 0]
        losses = (target.link.with_cuts_from(outputs, truth).values(outputs) - truth[:, None]).abs()
    else:
        losses = (~target.score(target.answers(logits), truth[:, None])).float()
    # One more mistake is counted, so that a few labels without any do not make the curve soar.
    return float(losses.mean() + max(float(losses.max()), 1e-6) / len(training))
