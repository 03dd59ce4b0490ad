"""Which images to label next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import NO_LABEL, Findings, Labels
from augwise.prediction.expectation import RANDOM
from augwise.prediction.fitting import Fit, quick_fit
from augwise.prediction.review import worth_labelling

# The column of a table of labels that says how each image was chosen, and its values.
CHOSEN_BY = "chosen_by"
COVERAGE, UNCERTAIN, RARE, GRID, USER = "coverage", "uncertain", "rare", "grid", "user"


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
    fit: Fit | None = None,
    seed: int = 0,
) -> list[Choice]:
    """The next `count` images among the indices `candidates`, or all that are left, in the order to label them.

    `features` [image, feature], `labels`, `chosen_by` ("" where nothing is recorded) and `group_ids` cover every
    image. One that has a label or a `chosen_by` is never chosen again. Pass the `fit` of these labels if you have it.
    """
    how = np.array([""] * len(features) if chosen_by is None else chosen_by, dtype=object)
    taken = how != ""
    if labels is not None:
        taken |= labels.known if isinstance(labels, Findings) else labels.codes != NO_LABEL
        fit = fit or quick_fit(features, labels, chosen_by=chosen_by, group_ids=group_ids)
    pool = np.random.default_rng([seed, taken.sum()]).permutation(candidates[~taken[candidates]])
    count = min(count, len(pool))
    drawn = (taken.sum() + count) // 5 - taken.sum() // 5
    choices, pool = [Choice(int(image), RANDOM) for image in pool[:drawn]], pool[drawn:]
    unit = normalize(features - features.mean(dim=0))
    if fit is not None and len(fit.classes) > 1 and taken.sum() >= 30:
        picks = worth_labelling(fit.probabilities, unit, pool, group_ids, count - drawn)
        return choices + [Choice(image, UNCERTAIN) for image in picks]
    pool = pool[: max(2000, count)]
    kernel = (2 * unit[pool] @ unit[pool].T - 2).exp()
    density, covered = kernel.mean(dim=1), (2 * unit[pool] @ unit[taken].T - 2).exp().sum(dim=1)
    for step in range(count - drawn):
        best = int((density - covered / (taken.sum() + step + 1)).argmax())
        covered += kernel[best]
        density[best] = -torch.inf
        choices.append(Choice(int(pool[best]), COVERAGE))
    return choices
