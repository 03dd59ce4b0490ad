"""Which changes of the images a classifier can learn to ignore."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.regression import USUAL_PENALTY, enough_to_choose_by
from augwise.classifiers.training_set import TrainingSet, with_constant
from augwise.numerics import left_out_errors

# Views may raise the squared error on unchanged images by this share of it. Few labels could not prove the harm that
# a view does, so no proof is asked for.
_TOLERATED = 0.03
_PRICE = 0.06  # and by this share of the error that they remove from changed images
_NOT_LEARNT = 1e4  # the penalty of a row that is only scored


def harmless_changes(metric: NeighbourMetric, training: TrainingSet) -> list[str]:
    """Those whose views do little harm to the unchanged images, when each is left out with its views and its group.

    Where the class is a tint or a brightness, a view that changes it looks like another class (Xiao et al. 2021).
    """
    if not len(training.views):
        return []
    errors = _LeftOutErrors(enough_to_choose_by(training).through(metric.maps(metric.given_weights)[0]))
    without_views = errors.clean([])

    @cache
    def excess(*names: str) -> float:
        return errors.clean(list(names)) - (1 + _TOLERATED) * without_views

    @cache
    def price(name: str) -> float:
        return _PRICE * max(0, errors.changed(name, learnt=[]) - errors.changed(name, learnt=[name]))

    def is_harmless(*names: str) -> bool:
        return excess(*names) <= 0 or any(excess(*names) <= price(name) for name in names)

    kept = list(filter(is_harmless, training.views.names))
    # Changes that do little harm alone may do much together.
    while kept and not is_harmless(*kept):
        kept.remove(max(kept, key=lambda name: excess(name) - price(name)))
    return kept


class _LeftOutErrors:
    """Mean squared errors of ridge regressions that learn from the images, and from the views of some changes."""

    def __init__(self, training: TrainingSet) -> None:
        views = training.views
        points, outputs = map(torch.cat, zip(*training.batches(), strict=True))
        # The rows are the images, the views as they are learnt from, and the views as they are scored.
        self._points = torch.cat([points, with_constant(views.features)])
        self._outputs = torch.cat([outputs, training.outputs(views.rows)])
        self._groups = training.group_numbers[np.concatenate([np.arange(len(training)), views.rows, views.rows])]
        self._penalties = torch.full((len(self._points),), USUAL_PENALTY)
        self._penalties[len(points) :] = _NOT_LEARNT
        self._training = training

    def clean(self, learnt: list[str]) -> float:
        images = np.arange(len(self._training))
        return self._error(np.concatenate([self._views_under(learnt), images]), len(images))

    def changed(self, name: str, learnt: list[str]) -> float:
        images = np.arange(len(self._training))
        scored = self._views_under([name]) + len(self._training.views)
        return self._error(np.concatenate([self._views_under(learnt), images, scored]), len(scored))

    def _views_under(self, changes: list[str]) -> np.ndarray:
        return len(self._training) + np.flatnonzero(np.isin(self._training.views.changes, changes))

    def _error(self, rows: np.ndarray, count: int) -> float:
        """Of the last `count` of the `rows`. An output that overshoots its aim is no error."""
        if not count:
            return 0.0
        points = self._points[rows]
        outputs = self._outputs[rows]
        errors = left_out_errors(points @ points.T, outputs, self._penalties[rows], self._groups[rows])
        shortfalls = torch.where(outputs > 0, errors, -errors).clamp(min=0)
        return float(shortfalls[-count:].square().sum(dim=1).mean())
