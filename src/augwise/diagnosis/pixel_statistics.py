"""Do the labels need something that the encoder dropped? Add simple statistics of it, and see if a probe gains."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from augwise.classifiers.intervals import Z
from augwise.classifiers.linear import LogisticProblem
from augwise.data.imageset import NO_LABEL
from augwise.data.splits import folds
from augwise.diagnosis.results import Cue

_FOLDS, _PENALTY, _FEWEST_IMAGES = 3, 0.03, 30
_DIRECTIONS = 8


def colour_statistics(views: Tensor) -> Tensor:
    """Quantiles of each channel's difference from gray, which is just what `gray` erases."""
    chroma = (views - views.mean(dim=1, keepdim=True)).flatten(2)
    picks = (torch.tensor([0.03, 0.25, 0.5, 0.75, 0.97]) * chroma.shape[2]).long()
    return chroma.sort(dim=2).values[..., picks].flatten(1)


def orientation_statistics(views: Tensor) -> Tensor:
    """Edge directions by quadrant, less their mean over the four quarter turns: just what `rotate` erases."""
    angles = torch.arange(_DIRECTIONS).view(-1, 1, 1) * 2 * math.pi / _DIRECTIONS

    def edges(gray: Tensor) -> Tensor:
        down, across = torch.gradient(gray, dim=(2, 3))
        strengths = (down * angles.sin() + across * angles.cos()).clamp(min=0).pow(4)
        energy = adaptive_avg_pool2d(strengths, 2).flatten(1).pow(0.25)
        return energy / energy.mean(dim=1, keepdim=True).clamp(min=1e-6)

    turned = torch.stack([edges(views.mean(dim=1, keepdim=True).rot90(turns, (2, 3))) for turns in range(4)])
    return turned[0] - turned.mean(dim=0)


def measure_cues(
    views: Tensor, features: Tensor, columns: Mapping[str, Tensor], group_ids: np.ndarray | None = None
) -> list[Cue]:
    """From clean views, their embeddings, and each label column's codes."""
    statistics = {"colour": colour_statistics(views), "orientation": orientation_statistics(views)}
    statistics = {kind: values for kind, values in statistics.items() if values.std(dim=0).max() > 1e-4}
    cues = []
    for column, codes in columns.items():
        known = codes != NO_LABEL
        if known.sum() < _FEWEST_IMAGES or len(codes[known].unique()) < 2:
            continue
        parts = torch.from_numpy(
            folds(codes[known].numpy(), None if group_ids is None else group_ids[known.numpy()], _FOLDS)
        )
        if len(parts.unique()) < _FOLDS:
            continue
        embedded = _cross_validated(features[known], codes[known], parts)
        for kind, values in statistics.items():
            # Repeated, or the penalty would let hundreds of features drown these few.
            weighted = values.repeat(1, max(1, features.shape[1] // (4 * values.shape[1])))
            together = _cross_validated(torch.cat([features, weighted], dim=1)[known], codes[known], parts)
            cue = Cue(
                kind=kind,
                column=column,
                alone=float(_cross_validated(weighted[known], codes[known], parts).mean()),
                encoder=float(embedded.mean()),
                together=float(together.mean()),
                noise=Z * float((together - embedded).std()) / len(together) ** 0.5,
            )
            cues.append(cue)
    return cues


def _cross_validated(features: Tensor, codes: Tensor, parts: Tensor) -> Tensor:
    """[image]: 1 where a probe that did not see the image is right."""
    correct = torch.zeros(len(codes), dtype=torch.float64)
    for fold in range(_FOLDS):
        held = parts == fold
        probe = LogisticProblem(features[~held], codes[~held]).solve(_PENALTY)
        correct[held] = (probe.predict(features[held]) == codes[held]).double()
    return correct
