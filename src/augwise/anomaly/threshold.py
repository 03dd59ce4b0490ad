"""The threshold as a tolerance bound: in nine fits of ten, no more than the share asked for of good images exceeds it.

It is the left-out score of some rank from the top. How many good images exceed a rank does not depend on how their
scores are distributed (Wilks, 1941), but it does on how alike the images of a group are. So the rank is found on
simulated fits with the same groups. Only beyond the highest score is anything assumed: an exponential tail.
"""

from __future__ import annotations

import numpy as np
from pydantic import BaseModel
from scipy import optimize, special, stats

CONFIDENCE = 0.9
_SIMULATED_FITS = 4000


class FalseAlarms(BaseModel):
    """The share of new good images that a threshold flags. It depends on which good images were fitted on.

    Attributes
    ----------
    value : float
        In half of all fits the share is lower, and in half it is higher.
    low, high : float
        In one fit of ten it is under `low`, and in one of ten over `high`.
    """

    value: float
    low: float
    high: float


def tolerance_bound(scores: np.ndarray, groups: np.ndarray, share: float) -> tuple[float, FalseAlarms]:
    """From the scores of good images that were left out of the fit, and the number of each one's group."""
    simulated = np.sort(_simulated_scores(scores, groups), axis=1)

    def false_alarms(log_rank: float) -> FalseAlarms:
        shares = np.exp(-_score_at(simulated, log_rank))
        low, value, high = np.quantile(shares, (1 - CONFIDENCE, 0.5, CONFIDENCE))
        return FalseAlarms(value=value, low=low, high=high)

    # The lowest score flags nearly every image, and one that is far enough beyond the highest flags none.
    log_rank = optimize.brentq(lambda each: false_alarms(each).high - share, -1e6, np.log(len(scores)))
    return float(_score_at(np.sort(scores)[None], log_rank)[0]), false_alarms(log_rank)


def _score_at(ascending: np.ndarray, log_rank: float) -> np.ndarray:
    """[fit] of scores [fit, image]. The highest has the rank 1, and a rank under 1 lies beyond it."""
    count = ascending.shape[1]
    if log_rank >= 0:
        place = max(0, count - np.exp(log_rank))
        below = min(int(place), count - 2)
        return ascending[:, below] + (place - below) * (ascending[:, below + 1] - ascending[:, below])
    upper_half = ascending[:, count // 2 :]
    tail_length = upper_half.mean(axis=1) - ascending[:, count // 2 - 1]
    return ascending[:, -1] - log_rank * tail_length


def _simulated_scores(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[fit, image]: standard exponential, and as alike within a group as `scores` may be."""
    random = np.random.RandomState(0)  # a frozen generator
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    correlations = _plausible_correlations(scores, group_of, sizes, random)[:, None]
    shared = random.standard_normal((_SIMULATED_FITS, len(sizes)))[:, group_of]
    own = random.standard_normal(shared.shape)
    return -special.log_ndtr(np.sqrt(correlations) * shared + np.sqrt(1 - correlations) * own)


def _plausible_correlations(
    scores: np.ndarray, group_of: np.ndarray, sizes: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """[fit]: intraclass correlations from an analysis of variance. They vary as much as a few groups leave open."""
    images, groups = len(scores), len(sizes)
    if groups in (1, images):
        return np.zeros(_SIMULATED_FITS)
    normal = special.ndtri(stats.rankdata(scores) / (images + 1))
    means = np.bincount(group_of, normal) / sizes
    between = sizes @ (means - normal.mean()) ** 2 / random.chisquare(groups - 1, _SIMULATED_FITS)
    within = np.sum((normal - means[group_of]) ** 2) / random.chisquare(images - groups, _SIMULATED_FITS)
    usual_size = (images - sizes @ sizes / images) / (groups - 1)
    of_groups = np.maximum(between - within, 0) / usual_size
    return np.divide(of_groups, of_groups + within, out=np.zeros(_SIMULATED_FITS), where=within > 0)
