"""The images most worth labelling next, and the labels most likely wrong."""

from __future__ import annotations

import numpy as np
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

_CANDIDATES_PER_PICK, _NEAR_DUPLICATE = 20, 0.9
# What a pick adds to the margin of others that are torn between the same classes, or come from the same group.
_SAME_DOUBT, _SAME_GROUP = 0.02, 0.05
# A label is doubted if another class is this many times as likely.
_ODDS = 3.0


class Flagged(BaseModel):
    path: str
    label: str  # the predicted one
    confidence: float
    other: str  # the runner-up, or for a doubted label the given one
    other_probability: float


def worth_labelling(
    probabilities: Tensor, features: Tensor, candidates: np.ndarray, group_ids: np.ndarray | None, count: int
) -> list[int]:
    """Those with the narrowest margin between two classes, spread over pairs of classes, groups and looks."""
    top = probabilities.topk(2)
    margins = (top.values[:, 0] - top.values[:, 1]).numpy()
    pool = candidates[margins[candidates].argsort(kind="stable")[: _CANDIDATES_PER_PICK * count]]
    costs, pairs, unit = (
        margins[pool].astype(np.float64),
        top.indices[pool].sort().values.numpy(),
        normalize(features[pool]),
    )
    picks = []
    for _ in range(min(count, len(pool))):
        picks.append(int(pool[best := costs.argmin()]))
        costs += _SAME_DOUBT * (pairs == pairs[best]).all(axis=1) + (unit @ unit[best] > _NEAR_DUPLICATE).numpy()
        costs += 0 if group_ids is None else _SAME_GROUP * (group_ids[pool] == group_ids[pool[best]])
        costs[best] = np.inf
    return picks


def likely_wrong(held_out: Tensor, codes: Tensor) -> list[int]:
    """From probabilities [image, class] that were made without the image's label. The least believable first."""
    given, best = held_out.gather(1, codes[:, None])[:, 0], held_out.amax(dim=1)
    order = (given - best).argsort(stable=True)
    return order[(best > _ODDS * given)[order]].tolist()


def flagged(path: str, probabilities: Tensor, classes: list[str], other: int | None = None) -> Flagged:
    first, second = probabilities.topk(2).indices.tolist()
    other = second if other is None else other
    return Flagged(
        path=path,
        label=classes[first],
        confidence=float(probabilities[first]),
        other=classes[other],
        other_probability=float(probabilities[other]),
    )
