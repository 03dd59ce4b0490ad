"""What an accuracy hides where classes are uneven. Each takes weights [draw, image], so that it can be bootstrapped."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import BaseModel

_DRAWS = 200
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


class Bounded(BaseModel):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: np.ndarray) -> Bounded:
        """From the sample's own value, then the bootstrap's."""
        low, high = np.percentile(draws[1:], (2.5, 97.5))
        return cls(value=draws[0], low=low, high=high)


def bootstrap_weights(group_ids: np.ndarray) -> np.ndarray:
    """The sample itself, then resamples of its groups."""
    group_ids, random = np.unique(group_ids, return_inverse=True)[1], np.random.RandomState(0)
    groups = group_ids.max() + 1
    return np.vstack(
        [np.ones(len(group_ids)), random.multinomial(groups, np.full(groups, 1 / groups), _DRAWS)[:, group_ids]]
    )


def balanced_accuracy(predictions: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[draw]: the mean recall of the classes that the draw has."""
    right = np.array([np.bincount(truth, draw * (predictions == truth)) for draw in weights])
    members = np.array([np.bincount(truth, draw) for draw in weights])
    return (right / members.clip(min=1)).sum(axis=1) / (members > 0).sum(axis=1)


def auroc(scores: np.ndarray, present: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[draw]: the mean area under the ROC curve of the classes in `scores` and `present`, both [image, class].

    Sorting again for every draw would be slow, so a draw adds up each image's influence (DeLong et al. 1988).
    """
    from scipy.stats import rankdata

    areas, influence = [], np.zeros(len(scores))
    for column, own in zip(scores.T.copy(), present.T.copy(), strict=True):
        # Mann and Whitney's statistic: scikit-learn's roc_auc_score is too slow for a thousand classes.
        areas.append(area := (rankdata(column)[own].mean() - (own.sum() + 1) / 2) / (~own).sum())
        influence[own] += (_share_below(column[own], column[~own]) - area) / own.sum()
        influence[~own] += (1 - _share_below(column[~own], column[own]) - area) / (~own).sum()
    return (np.mean(areas) + (weights - 1) @ influence / len(areas)).clip(0, 1)


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    others = np.sort(others)
    return np.mean([others.searchsorted(scores, side) for side in _SIDES], axis=0) / len(others)
