"""Whether more labels are worth it: how the errors grew with fewer of them, and what twice as many should give."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from augwise.classifiers.cross_validation import assign_folds, cross_val_logits
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metrics import Bounded
from augwise.classifiers.targets import Number
from augwise.classifiers.training_set import TrainingSet

_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
_FEWEST_LABELS = 5  # of a point of the curve
# Each doubling removes about this much of the error of a number. It counts as much as the user's own curve does.
_USUAL_FACTOR = 0.9

Curve = dict[int, float]  # by the number of labels: the error, as a multiple of that with all of them


def measure_curve(learner: Callable[[TrainingSet], LinearProbe], validated: TrainingSet) -> Curve:
    """By cross-validation, in which each fold learns from a share of its labels. A smaller share has fewer groups."""
    training = validated.under([])
    target, truth = training.target, training.targets
    assignments = assign_folds(training.strata, training.groups)
    random = np.random.RandomState(0)

    def on_a_share(share: float, fold: TrainingSet) -> LinearProbe:
        groups = fold.group_numbers
        order = random.permutation(groups.max() + 1)[groups].argsort(kind="stable")
        return learner(fold[order[: max(2, round(share * len(fold)))]])

    errors = {}
    for share in (each for each in _SHARES if each * len(training) >= _FEWEST_LABELS):
        logits, _ = cross_val_logits(partial(on_a_share, share), training, training.views, assignments)
        if isinstance(target, Number):
            link = target.link.with_cuts_from(logits[..., 0], truth)
            losses = (link.values(logits[..., 0]) - truth[:, None]).abs()
        else:
            losses = (~target.score(target.answers(logits), truth[:, None])).float()
        # One more error, so that a few labels without a mistake do not make the curve soar.
        errors[round(share * len(training))] = float(losses.mean() + losses.max() / len(training)) + 1e-9
    return {count: error / errors[len(training)] for count, error in errors.items()} if len(errors) > 1 else {}


def error_with_twice_the_labels(error: Bounded, curve: Curve) -> Bounded:
    """The last two doublings say what the next will do."""
    factors = list(curve.values())[-3:]
    own = min(1.0, factors[0] ** (-1 / (len(factors) - 1)))
    return with_factor(error, (own * _USUAL_FACTOR) ** 0.5)


def with_factor(error: Bounded, factor: float) -> Bounded:
    """The interval allows for half the gain, and for half as much again."""
    return Bounded(value=error.value * factor, low=error.low * factor**1.5, high=error.high * factor**0.5)
