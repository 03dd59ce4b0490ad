"""Which images a diagnosis or the advisor looks at. They lead to choices, so they keep away from the test split."""

from __future__ import annotations

import numpy as np

from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, TRAINING_SPLITS, Labels
from augwise.views.draw import shuffled

_FEWEST_PER_CLASS, _COMPANY = 10, 4


def default_sample(size: int) -> int:
    """Fewer of larger images, so that the cost grows more slowly than their pixels."""
    return int(np.clip(2000 * (32 / size) ** 2, 300, 2000))


def choose_sample(
    candidates: np.ndarray, target: Labels | None, most: int, seed: int = 0, group_ids: np.ndarray | None = None
) -> np.ndarray:
    """A few of each class, then labelled images at random, then unlabelled ones. Too many classes are thinned."""
    order = shuffled(candidates, f"{seed}/diagnosis")
    if group_ids is not None:
        order = _in_company(order, group_ids[order])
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


def _in_company(order: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """A few of a group at a time. Among many small groups, a random sample would hold one image of each."""
    by_group = group_ids.argsort(kind="stable")
    places = np.arange(len(order)) - np.searchsorted(group_ids[by_group], group_ids[by_group])
    turns = by_group[np.arange(len(order)) - places % _COMPANY]
    return order[by_group[turns.argsort(kind="stable")]]


def sample_of(catalog: Catalog, most: int, seed: int) -> tuple[Catalog, int]:
    """Chosen before any image is decoded, so that a larger set costs little more. With how many there were."""
    candidates = np.flatnonzero(np.isin(catalog.splits, TRAINING_SPLITS))
    candidates = candidates if len(candidates) > 1 else np.arange(len(catalog.ids))
    chosen = choose_sample(candidates, catalog.target(), most, seed, catalog.group_ids())
    return catalog.subset(chosen.tolist(), labelled=True), len(candidates)
