"""Can a linear probe tell by how many quarter turns an image was rotated? It needs no labels."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.intervals import Estimate
from augwise.classifiers.linear import LogisticProblem, choose_penalty
from augwise.data.imageset import ImageSet
from augwise.data.splits import folds
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.views.draw import shuffled

_MOST_IMAGES = 2500


class RotationScores(Estimate):
    untrained: float
    train_images: int


def rotation(embedder: Embedder, untrained: Embedder, sample: int | None) -> RotationScores:
    correct, baseline = (turns_told_right(subject, sample) for subject in (embedder, untrained))
    fit, test = _split(embedder.images, sample)
    group_ids = embedder.images.group_ids_of(test)
    return RotationScores.of(correct, group_ids, untrained=Estimate.of(baseline).accuracy, train_images=len(fit))


def _split(images: ImageSet, sample: int | None) -> tuple[np.ndarray, np.ndarray]:
    fit = shuffled(images.training_indices, "rotation")
    test = shuffled(images.scored_indices, "rotation")
    if not len(test):
        held = _fifth(images, fit)
        test, fit = fit[held], fit[~held]
    if not len(fit):
        raise InputError(f"{images.name} has too few images for the rotation probe. Give it two or more.")
    return fit[: sample or _MOST_IMAGES], test[: sample or _MOST_IMAGES]


def _fifth(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    return folds(np.zeros_like(indices), images.group_ids_of(indices), 5) == 0


def turns_told_right(embedder: Embedder, sample: int | None = None) -> Tensor:
    """[test image, turn]"""
    fit, test = _split(embedder.images, sample)
    both = np.concatenate([fit, test])
    with embedder.progress.task("Rotating", 4 * len(both)) as advance:
        turned = [embedder.clean(both, advance, partial(torch.rot90, k=turns, dims=(2, 3))) for turns in range(4)]
    features, turns = torch.stack(turned, dim=1).flatten(0, 1), torch.arange(4).repeat(len(both))
    fitted, held = 4 * len(fit), _fifth(embedder.images, fit).repeat(4)  # all four turns of an image stay on one side
    rest, tune = (np.flatnonzero(~held), np.flatnonzero(held)) if not held.all() else (np.arange(fitted), np.arange(0))
    penalty = choose_penalty(features[rest], turns[rest], features[tune], turns[tune])
    probe = LogisticProblem(features[:fitted], turns[:fitted]).solve(penalty)
    return (probe.predict(features[fitted:]) == turns[fitted:]).view(-1, 4)
