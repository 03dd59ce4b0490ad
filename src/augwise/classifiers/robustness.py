"""Which changes of the images a classifier can learn to ignore, and what each change costs it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import OutOfFold
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.regression import (
    USUAL_PENALTY,
    clear_gain,
    enough_to_choose_by,
    left_out_errors,
    mapped,
)
from augwise.classifiers.results import ChangeScores
from augwise.classifiers.targets import are_right, strata
from augwise.classifiers.training_set import TrainingSet, Views

_TOLERATED = 0.1  # views may raise the squared error on unchanged images by this share


def harmless_changes(metric: NeighbourMetric, training: TrainingSet) -> list[str]:
    """Those whose views do not clearly harm the unchanged images, when an image is left out with its views and group.

    Where the class is a tint or a brightness, a view that changes it looks like another class (Xiao et al. 2021).
    """
    if not len(training.views):
        return []
    few = enough_to_choose_by(training)
    shown = np.concatenate([np.arange(len(few)), few.views.rows])
    points, outputs = map(torch.cat, zip(*few.batches(), strict=True))
    points = mapped(points, metric.maps(metric.given_weights)[0])
    kernel = points @ points.T
    penalties = torch.full((len(shown),), USUAL_PENALTY)

    def squared_errors(changes: list[str]) -> Tensor:
        used = np.flatnonzero(np.concatenate([np.ones(len(few), bool), np.isin(few.views.changes, changes)]))
        errors = left_out_errors(kernel[used][:, used], outputs[used], penalties[used], few.group_numbers[shown[used]])
        return errors[: len(few)].square().sum(dim=1)

    without_views = squared_errors([])

    def is_harmful(errors: Tensor) -> bool:
        return clear_gain(errors - without_views, few.group_numbers) > _TOLERATED * without_views.mean().item()

    alone = {name: squared_errors([name]) for name in training.views.names}
    kept = [name for name, errors in alone.items() if not is_harmful(errors)]
    # Changes that do little harm alone may do much together.
    while kept and is_harmful(squared_errors(kept)):
        kept.remove(max(kept, key=lambda name: float(alone[name].mean())))
    return kept


def score_changes(
    held_out: OutOfFold, views: Views, view_logits: Tensor, learnt: list[str], accuracy: float
) -> dict[str, ChangeScores]:
    """Each view is compared with its own image, which takes out the luck of which images have one.

    `accuracy` is what is expected on unchanged images.
    """
    classes = strata(held_out.targets)
    class_shares = np.bincount(classes) / len(classes)
    clean = held_out.right.double().mean(dim=1).numpy()
    changed = are_right(view_logits.transpose(0, 1), held_out.targets[views.rows]).double().mean(dim=0).numpy()
    scores = {}
    for name in views.names:
        own = views.changes == name
        rows = views.rows[own]
        counts = np.bincount(classes[rows], minlength=len(class_shares))
        losses = np.bincount(classes[rows], clean[rows] - changed[own], minlength=len(class_shares))
        by_class = losses[counts > 0] / counts[counts > 0]
        cost = float(np.average(by_class, weights=class_shares[counts > 0]))
        scores[name] = ChangeScores(
            images=len(rows),
            accuracy=float(np.clip(accuracy - cost, 0, 1)),
            cost=cost,
            balanced_cost=float(by_class.mean()),
            clear=clear_gain(torch.from_numpy(clean[rows] - changed[own]), np.arange(len(rows))) > 0,
            learnt=name in learnt,
        )
    return scores
