"""Which images to label next: first those that cover the data, then uncertain and rare ones, and a few at random."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.classifiers.fitting import Fit
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.regression import choose_part_weights, fit_ridge
from augwise.classifiers.targets import Number, Target, differ, labelled_rows
from augwise.classifiers.training_set import TrainingSet
from augwise.data.imageset import Findings, Labels
from augwise.data.neighbours import nearest
from augwise.embeddings import chunks
from augwise.labels.chosen_by import COVERAGE, GRID, RANDOM, RARE, UNCERTAIN, USER

_ONE_RANDOM_IN = 5  # of the chosen images: they keep the expected accuracy honest
_ONE_RARE_IN = 10
_FEWEST_TO_FIT = 15  # with fewer labels, a classifier's doubts say little
_RARE_BELOW = 10  # a class is rare while it has fewer labels than this, and than half of an even share
_MOST_COMPARED = 2500  # images, of which each is compared with every other
_RECHECKED_AT_ONCE = 16  # of the images that promise most
# An image's weight falls by a factor of e with each such share of the images that is less certain than it.
_UNCERTAIN_SHARE = 0.2
_SAME_GROUP_DISCOUNT = 0.8  # on an image's gain, for each of its group that is chosen


class Choice(NamedTuple):
    image: int
    chosen_by: str


def choose(
    features: Tensor,
    labels: Labels | Findings | None,
    candidates: np.ndarray,
    count: int,
    *,
    chosen_by: Sequence[str] | None = None,
    group_ids: np.ndarray | None = None,
    metric: NeighbourMetric | None = None,
    classifier: Fit | None = None,
    test: np.ndarray | None = None,
    seed: int = 0,
) -> list[Choice]:
    """The next `count` images among the indices `candidates`, or all that are left, in the order to label them.

    `features` [image, feature], `labels`, `chosen_by` ("" where nothing is recorded) and `group_ids` cover every
    image. One that has a label or a `chosen_by` is never chosen again. Pass the `classifier` of these labels if you
    have it, or else the `metric` if the encoder has parts. The labels of the indices `test` are not used.
    """
    how = np.array([""] * len(features) if chosen_by is None else chosen_by, dtype=object)
    known = labelled_rows(labels, test)
    taken = np.union1d(known, np.flatnonzero(how != ""))
    pool = np.random.default_rng([seed % 2**32, len(taken)]).permutation(np.setdiff1d(candidates, taken))
    count = min(count, len(pool))
    if not count:
        return []
    metric = classifier.metric if classifier else metric or NeighbourMetric(features, None, group_ids)

    # Counted over all rounds, so that the shares hold even one image at a time.
    before = len(taken) - int(np.isin(how, (GRID, USER)).sum())
    random_count = (before + count) // _ONE_RANDOM_IN - before // _ONE_RANDOM_IN
    rare_count = (before + count) // _ONE_RARE_IN - before // _ONE_RARE_IN
    random = pool[:random_count]
    pool = pool[random_count:]
    left = count - random_count

    training = classifier.training if classifier else None
    if training is None and labels is not None:
        groups = None if group_ids is None else group_ids[known]
        training = TrainingSet.of(metric.unit_rows(features, known), labels, known, groups)
    if training is not None and isinstance(training.target, Number):  # which has no borders to be uncertain at
        rare, weights, kind = pool[:0], torch.ones(len(pool)), COVERAGE
    elif (
        training is not None
        and len(training) >= _FEWEST_TO_FIT
        and len(pool)
        and (classifier or differ(training.targets))
    ):
        scores = classifier.probabilities[pool] if classifier else _ridge_scores(metric, training, features, pool)
        rare = pool[_likeliest_of_rare_classes(scores, training, min(rare_count, left))]
        weights = uncertainty(training.target, scores)
        kind = UNCERTAIN
    else:
        # Coverage prefers typical images, so it is the slowest way to a second class.
        seeks_second_class = len(known) >= _FEWEST_TO_FIT and len(pool) > 0
        rare = _farthest(features, pool, known, math.ceil(left / 2)) if seeks_second_class else pool[:0]
        weights = torch.ones(len(pool))
        kind = COVERAGE

    others = np.flatnonzero(~np.isin(pool, rare))
    taken = np.concatenate([taken, random, rare])
    covering = cover(metric, features, pool[others], weights[others], taken, left - len(rare), group_ids)
    return _interleaved({kind: covering, RARE: rare.tolist(), RANDOM: random.tolist()})


def uncertainty(target: Target, probabilities: Tensor) -> Tensor:
    """[image]: a weight from 0 to 1, by the ranking of its margin between the two likeliest answers."""
    margins = target.margin(probabilities)
    ranks = torch.searchsorted(margins.sort().values, margins)
    return (-ranks / (_UNCERTAIN_SHARE * len(margins))).exp()


def cover(
    metric: NeighbourMetric,
    features: Tensor,
    pool: np.ndarray,
    weights: Tensor,
    taken: np.ndarray,
    count: int,
    group_ids: np.ndarray | None = None,
) -> list[int]:
    """One at a time, the image of `pool` that brings most of the others' `weights` nearer to a chosen image.

    This is greedy facility location, with a Gaussian kernel in the space of the neighbours.
    """
    picks: list[int] = []
    while (wanted := min(count - len(picks), len(pool), _MOST_COMPARED // 4)) > 0:
        compared = weights.argsort(descending=True, stable=True)[:_MOST_COMPARED].numpy()
        found = compared[_cover(metric, features, pool[compared], weights[compared], taken, wanted, group_ids)]
        picks += pool[found].tolist()
        taken = np.append(taken, pool[found])
        kept = np.delete(np.arange(len(pool)), found)
        pool = pool[kept]
        weights = weights[kept]
    return picks


def _cover(
    metric: NeighbourMetric,
    features: Tensor,
    pool: np.ndarray,
    weights: Tensor,
    taken: np.ndarray,
    count: int,
    group_ids: np.ndarray | None,
) -> list[int]:
    """Places in a `pool` that is small enough to compare each image with every other."""

    def points(rows: np.ndarray | Tensor) -> Tensor:
        return normalize(metric.unit(features[rows]) @ metric.maps(metric.given_weights)[0])

    own = points(pool)
    kernel = (own @ own.T).sub_(1).mul_(2).exp_()
    covered = torch.zeros(len(pool))
    for rows in torch.from_numpy(taken).split(_MOST_COMPARED) if len(taken) else ():
        covered = covered.maximum((2 * (own @ points(rows).T).amax(dim=1) - 2).exp())
    gains = (kernel - covered).clamp_(min=0) @ weights
    discounts = torch.ones(len(pool))
    picks: list[int] = []
    while len(picks) < count:
        # Gains only ever fall, so one that is still the largest when it is brought up to date is the best.
        stale = gains.topk(min(_RECHECKED_AT_ONCE, len(pool) - len(picks)))
        gains[stale.indices] = (kernel[stale.indices] - covered).clamp_(min=0) @ weights * discounts[stale.indices]
        best = int(stale.indices[gains[stale.indices].argmax()])
        if gains[best] >= stale.values[-1] or len(stale.indices) < _RECHECKED_AT_ONCE:
            picks.append(best)
            covered = covered.maximum(kernel[best])
            gains[best] = -1
            if group_ids is not None:
                discounts[group_ids[pool] == group_ids[pool[best]]] *= _SAME_GROUP_DISCOUNT
    return picks


def _farthest(features: Tensor, pool: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """The images of `pool` least like any of `known`. Centred features would hide how alike those all are."""
    likeness = nearest(chunks.rows_of(features, pool), features[known[:_MOST_COMPARED]], 1)[0][:, 0]
    return pool[likeness.argsort(stable=True)[:count].numpy()]


def _ridge_scores(metric: NeighbourMetric, training: TrainingSet, features: Tensor, pool: np.ndarray) -> Tensor:
    """The classifier's own regression. It ranks the images as probabilities would, without cross-validation."""
    probe = fit_ridge(metric, training, choose_part_weights(metric, training))
    parts = torch.from_numpy(pool).split(chunks.ROWS)
    scores = torch.cat([probe.logits(metric.unit(features[rows])) for rows in parts])
    return scores - training.target.aims(torch.zeros(()))


def _likeliest_of_rare_classes(scores: Tensor, training: TrainingSet, count: int) -> list[int]:
    """Rows of `scores`. Each goes to the class that has the fewest labels by then."""
    counts = training.counts.clone()
    enough = min(_RARE_BELOW, len(training) / training.class_count / 2)
    picks: list[int] = []
    while len(picks) < count and counts.min() < enough:
        rarest = counts.argmin()
        likeliest = scores[:, rarest].topk(len(picks) + 1).indices.tolist()
        picks.append(next(row for row in likeliest if row not in picks))
        counts[rarest] += 1
    return picks


def _interleaved(kinds: dict[str, list[int]]) -> list[Choice]:
    """Each kind is spread evenly, so that a table that is only half filled in still has its share of each."""
    placed = [((n + 0.5) / len(own), Choice(image, kind)) for kind, own in kinds.items() for n, image in enumerate(own)]
    return [choice for _, choice in sorted(placed, key=lambda pair: pair[0])]
