"""Cross-validation that keeps each group in one fold and each view in its image's, and the calibration that it gives.

The two searches here are plain, since importing SciPy's would take longer than a fit on few labels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.targets import Target
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.splits import folds

FOLDS = 5
_MOST_REPEATED = 99  # with more labels, one repeat is steady enough
# The factors on ridge and on logistic regression that are expected before any label is seen.
USUAL_BLEND = torch.tensor([6.0, 0.2])
_MOST_LOGITS = 300_000  # enough to choose two factors by
_STEPS = (1.0, 0.3, 0.1, 0.03)  # of the search, in the logarithm of a factor
_STEPS_EITHER_WAY = 3
_TEMPERATURES = (0.5, 4.0)  # the range in which a temperature is sought
_HALVINGS = 10


def assign_folds(classes: np.ndarray, groups: np.ndarray | None, repeats: int = 3, seed: int = 0) -> np.ndarray:
    """[repeat, image]"""
    count = min(FOLDS, len(classes) if groups is None else len(np.unique(groups)))
    repeats = repeats if len(classes) <= _MOST_REPEATED else 1
    return np.stack([folds(classes, groups, count, seed + repeat) for repeat in range(repeats)])


def splits_of(assignments: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The repeat, the images that are held out, and the others. An image in fold -1 is never held out."""
    for repeat, assignment in enumerate(assignments):
        for fold in np.unique(assignment[assignment >= 0]):
            yield repeat, np.flatnonzero(assignment == fold), np.flatnonzero(assignment != fold)


def cross_val_logits(
    fit: Callable[[TrainingSet], LinearProbe], training: TrainingSet, views: Views, assignments: np.ndarray
) -> tuple[Tensor, Tensor]:
    """[image, repeat, output] and [view, repeat, output], each from a probe that saw nothing of its group."""
    logits = view_logits = torch.empty(0)
    for repeat, held, kept in splits_of(assignments):
        probe = fit(training[kept])
        if not len(logits):
            logits = torch.zeros(len(training), len(assignments), len(probe.bias))
            view_logits = torch.zeros(len(views), len(assignments), len(probe.bias))
        logits[held, repeat] = probe.logits(training.unit[held])
        held_views = np.flatnonzero(np.isin(views.rows, held))
        view_logits[held_views, repeat] = probe.logits(views.features[held_views])
    return logits, view_logits


def choose_blend(target: Target, held_out: Tensor, marks: Tensor) -> Tensor:
    """[member]: the factors that make the labels likeliest, from `held_out` [image, repeat, member, class].

    This also calibrates them, as a temperature would (Guo et al. 2017). The labels are smoothed as Platt's are, so
    that a few images without a mistake do not give certainty.
    """
    rows = np.random.RandomState(0).permutation(len(marks))[: _MOST_LOGITS // held_out.shape[-1]]
    members = held_out[rows].permute(1, 0, 3, 2).contiguous()
    aims = target.smoothed(marks[rows], 1 / (len(rows) + 2))
    usual = USUAL_BLEND[: members.shape[-1]].log()

    def loss(logarithms: Tensor) -> float:
        losses = target.loss(members @ logarithms.exp(), aims)
        return float(losses.mean(dim=0).sum() + (logarithms - usual).square().sum() / 2)

    offsets = torch.arange(-_STEPS_EITHER_WAY, _STEPS_EITHER_WAY + 1.0)
    grid = torch.cartesian_prod(*[offsets] * len(usual)).view(-1, len(usual))
    best = usual
    for step in _STEPS:
        best = min(best + step * grid, key=loss)
    return best.exp()


def temperature_for(target: Target, logits: Tensor, accuracy: float) -> float:
    """The one under which the mean confidence in these answers is `accuracy`."""
    answers = target.answers(logits)
    low, high = _TEMPERATURES
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        if target.confidence(target.probabilities(logits / middle), answers).mean() > accuracy:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)
