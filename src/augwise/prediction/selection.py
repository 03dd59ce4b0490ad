"""Which images to label next: first those that cover the data, then uncertain and rare ones, and a few at random."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import Findings, Labels
from augwise.embeddings import chunks
from augwise.evaluation.knn import nearest
from augwise.prediction.expectation import COVERAGE, GRID, RANDOM, RARE, UNCERTAIN, USER
from augwise.prediction.fitting import Fit
from augwise.prediction.probe import Examples, labelled_rows
from augwise.prediction.space import Space

# The column of a table of labels that says how each image was chosen.
CHOSEN_BY = "chosen_by"

_ONE_RANDOM_IN, _ONE_RARE_IN = 5, 10
_FEWEST_TO_FIT = 15
# A class is rare while it has fewer labels than this, and than half of an even share.
_RARE_BELOW = 10
_MOST_COMPARED, _RECHECKED_AT_ONCE = 2500, 16
# An image's weight falls by a factor of e with each such share of the images that is less certain than it.
_UNCERTAIN_SHARE = 0.2
_SAME_GROUP_DISCOUNT = 0.8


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
    space: Space | None = None,
    fit: Fit | None = None,
    test: np.ndarray | None = None,
    seed: int = 0,
) -> list[Choice]:
    """The next `count` images among the indices `candidates`, or all that are left, in the order to label them.

    `features` [image, feature], `labels`, `chosen_by` ("" where nothing is recorded) and `group_ids` cover every
    image. One that has a label or a `chosen_by` is never chosen again. Pass the `fit` of these labels if you have it,
    or else the `space` if the encoder has parts. The labels of the indices `test` are not used.
    """
    how = np.array([""] * len(features) if chosen_by is None else chosen_by, dtype=object)
    known = np.zeros(0, np.int64) if labels is None else labelled_rows(labels, test)
    taken = np.union1d(known, np.flatnonzero(how != ""))
    pool = np.random.default_rng([seed % 2**32, len(taken)]).permutation(np.setdiff1d(candidates, taken))
    if not (count := min(count, len(pool))):
        return []
    # Counted over all rounds, so that the shares hold even one image at a time.
    before = len(taken) - int(np.isin(how, (GRID, USER)).sum())
    drawn, rare_count = ((before + count) // step - before // step for step in (_ONE_RANDOM_IN, _ONE_RARE_IN))
    random, pool = pool[:drawn], pool[drawn:]
    space = fit.examples.space if fit else space or Space(features, None, group_ids)
    examples = fit.examples if fit else labels and Examples.of(space, features, labels, known, group_ids)
    if examples and len(examples) >= _FEWEST_TO_FIT and len(pool):
        scores = fit.probabilities[pool] if fit else _ridge_scores(examples, features, pool)
        rare = pool[_likeliest_of_rare_classes(scores, examples, min(rare_count, count - drawn))]
        kept = np.flatnonzero(~np.isin(pool, rare))
        pool, weights, kind = pool[kept], uncertainty(scores, examples.multilabel)[kept], UNCERTAIN
    else:
        # Coverage prefers typical images, so it is the slowest way to a second class.
        seeking = len(known) >= _FEWEST_TO_FIT and len(pool)
        rare = _farthest(features, pool, known, math.ceil((count - drawn) / 2)) if seeking else pool[:0]
        pool = pool[~np.isin(pool, rare)]
        weights, kind = torch.ones(len(pool)), COVERAGE
    taken, left = np.concatenate([taken, random, rare]), count - drawn - len(rare)
    covering = cover(space, features, pool, weights, taken, left, group_ids)
    return _interleaved({kind: covering, RARE: rare.tolist(), RANDOM: random.tolist()})


def uncertainty(probabilities: Tensor, multilabel: bool) -> Tensor:
    """[image]: a weight from 0 to 1, by the ranking of its margin between the two likeliest answers."""
    margins = (probabilities - 0.5).abs().amin(dim=1) if multilabel else -probabilities.topk(2).values.diff()[:, 0]
    return (-margins.argsort(stable=True).argsort() / (_UNCERTAIN_SHARE * len(margins))).exp()


def cover(
    space: Space,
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
        found = compared[_cover(space, features, pool[compared], weights[compared], taken, wanted, group_ids)]
        picks += pool[found].tolist()
        taken, kept = np.append(taken, pool[found]), np.delete(np.arange(len(pool)), found)
        pool, weights = pool[kept], weights[kept]
    return picks


def _cover(
    space: Space,
    features: Tensor,
    pool: np.ndarray,
    weights: Tensor,
    taken: np.ndarray,
    count: int,
    group_ids: np.ndarray | None,
) -> list[int]:
    """Places in a `pool` that is small enough to compare each image with every other."""

    def points(rows: np.ndarray | Tensor) -> Tensor:
        return normalize(space.unit(features[rows]) @ space.maps(space.given_weights)[0])

    own = points(pool)
    kernel, covered = (own @ own.T).sub_(1).mul_(2).exp_(), torch.zeros(len(pool))
    for rows in torch.from_numpy(taken).split(_MOST_COMPARED) if len(taken) else ():
        covered = covered.maximum((2 * (own @ points(rows).T).amax(dim=1) - 2).exp())
    gains, discounts, picks = (kernel - covered).clamp_(min=0) @ weights, torch.ones(len(pool)), list[int]()
    while len(picks) < count:
        # Gains only ever fall, so one that is still the largest when it is brought up to date is the best.
        stale = gains.topk(min(_RECHECKED_AT_ONCE, len(pool) - len(picks)))
        gains[stale.indices] = (kernel[stale.indices] - covered).clamp_(min=0) @ weights * discounts[stale.indices]
        best = int(stale.indices[gains[stale.indices].argmax()])
        if gains[best] >= stale.values[-1] or len(stale.indices) < _RECHECKED_AT_ONCE:
            picks.append(best)
            covered, gains[best] = covered.maximum(kernel[best]), -1
            if group_ids is not None:
                discounts[group_ids[pool] == group_ids[pool[best]]] *= _SAME_GROUP_DISCOUNT
    return picks


def _farthest(features: Tensor, pool: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """The images of `pool` least like any of `known`. Centred features would hide how alike those all are."""
    likeness = nearest(chunks.rows_of(features, pool), features[known[:_MOST_COMPARED]], 1)[0][:, 0]
    return pool[likeness.argsort(stable=True)[:count].numpy()]


def _ridge_scores(examples: Examples, features: Tensor, pool: np.ndarray) -> Tensor:
    """They rank the images as probabilities would, and need no cross-validation."""
    probe = examples.ridge
    parts = torch.from_numpy(pool).split(chunks.ROWS)
    return torch.cat([probe.logits(examples.space.unit(features[rows])) for rows in parts]) + 0.5 * examples.multilabel


def _likeliest_of_rare_classes(scores: Tensor, examples: Examples, count: int) -> list[int]:
    """Rows of `scores`. Each goes to the class that has the fewest labels by then."""
    counts, picks = examples.counts.clone(), list[int]()
    enough = min(_RARE_BELOW, len(examples) / examples.classes / 2)
    while len(picks) < count and counts.min() < enough:
        likeliest = scores[:, rarest := counts.argmin()].topk(len(picks) + 1).indices.tolist()
        picks.append(next(row for row in likeliest if row not in picks))
        counts[rarest] += 1
    return picks


def _interleaved(kinds: dict[str, list[int]]) -> list[Choice]:
    """Each kind is spread evenly, so that a table that is only half filled in still has its share of each."""
    placed = [((n + 0.5) / len(own), Choice(image, kind)) for kind, own in kinds.items() for n, image in enumerate(own)]
    return [choice for _, choice in sorted(placed, key=lambda pair: pair[0])]
