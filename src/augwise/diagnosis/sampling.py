"""Which images a diagnosis looks at. Its advice leads to choices, so it keeps away from the test split."""

from __future__ import annotations

import numpy as np

from augwise.data.imageset import NO_LABEL, Labels
from augwise.views.draw import shuffled

_FEWEST_PER_CLASS = 10


def default_sample(size: int) -> int:
    """Fewer of larger images, so that the cost grows more slowly than their pixels."""
    return int(np.clip(2000 * (32 / size) ** 2, 300, 2000))


def choose_sample(candidates: np.ndarray, target: Labels | None, most: int, seed: int = 0) -> np.ndarray:
    """A few of each class, then labelled images at random, then unlabelled ones. Too many classes are thinned."""
    order = shuffled(candidates, f"{seed}/diagnosis")
    if target is None or len(order) <= most:
        return np.sort(order[:most])
    codes = target.codes[order]
    urgency = np.where(codes == NO_LABEL, 2, 3)
    present = shuffled(np.unique(codes[codes != NO_LABEL]), f"{seed}/diagnosis classes")
    for code in present[: max(2, most // _FEWEST_PER_CLASS)]:
        members = np.flatnonzero(codes == code)
        urgency[members] = np.arange(len(members)) >= min(_FEWEST_PER_CLASS, most // 2)
    chosen = urgency.argsort(kind="stable")[:most]
    return np.sort(order[chosen[urgency[chosen] < 3]])
