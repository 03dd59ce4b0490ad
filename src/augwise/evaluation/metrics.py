"""What an accuracy hides where classes are uneven. Each takes weights [draw, image], so that it can be bootstrapped."""

from __future__ import annotations

from typing import Literal

import numpy as np

_DRAWS = 200
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def bootstrap_weights(group_ids: np.ndarray) -> np.ndarray:
    """The sample itself, then resamples of its groups."""
    group_ids, random = np.unique(group_ids, return_inverse=True)[1], np.random.RandomState(0)
    groups = group_ids.max() + 1
    return np.vstack(
        [np.ones(len(group_ids)), random.multinomial(groups, np.full(groups, 1 / groups), _DRAWS)[:, group_ids]]
    )


def balanced_accuracy(predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    members = truth[:, None] == np.unique(truth)
    return _mean_ratio(weights * (predictions == truth) @ members, weights @ members)


def auroc(probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean over classes of the area under the ROC curve of one against the rest. A tie counts half."""
    won, pairs = [], []
    for code in np.unique(truth):
        own, scores = truth == code, probabilities[:, code]
        rest = np.flatnonzero(~own)[scores[~own].argsort()]
        below = np.pad(weights[:, rest].cumsum(axis=1), ((0, 0), (1, 0)))
        beaten = sum(below[:, np.searchsorted(scores[rest], scores[own], side)] for side in _SIDES) / 2
        won.append((weights[:, own] * beaten).sum(axis=1))
        pairs.append(weights[:, own].sum(axis=1) * below[:, -1])
    return _mean_ratio(np.stack(won, axis=1), np.stack(pairs, axis=1))


def confusion(predictions: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class]"""
    return np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)


def _mean_ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Over the classes that a draw has; a half if it has none."""
    total, present = (parts / np.maximum(wholes, 1e-12)).sum(axis=1), (wholes > 0).sum(axis=1)
    return np.where(present > 0, total / np.maximum(present, 1), 0.5)
