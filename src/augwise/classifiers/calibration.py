"""From the regressions' outputs to probabilities that can be believed."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.targets import confidence_of, log_loss, probabilities_of

# The factors on ridge and on logistic regression that are expected before any label is seen.
USUAL_BLEND = torch.tensor([6.0, 0.2])
_MOST_LOGITS = 300_000  # enough to choose two factors by
_STEPS = (1.0, 0.3, 0.1, 0.03)  # of the search, in the logarithm of a factor
_STEPS_EITHER_WAY = 3
_TEMPERATURES = (0.5, 4.0)  # the range in which a temperature is sought
_HALVINGS = 10


def choose_blend(held_out: Tensor, targets: Tensor) -> Tensor:
    """[member]: the factors that make the labels likeliest, from `held_out` [image, repeat, member, class].

    This also calibrates them, as a temperature would (Guo et al. 2017). The labels are smoothed as Platt's are, so
    that a few images without a mistake do not give certainty. A grid search spares `predict` the import of SciPy.
    """
    rows = np.random.RandomState(0).permutation(len(targets))[: _MOST_LOGITS // held_out.shape[-1]]
    members = held_out[rows].permute(1, 0, 3, 2).contiguous()
    usual = USUAL_BLEND[: members.shape[-1]].log()

    def loss(logarithms: Tensor) -> float:
        losses = log_loss(members @ logarithms.exp(), targets[rows], smoothing=1 / (len(rows) + 2))
        return float(losses.mean(dim=0).sum() + (logarithms - usual).square().sum() / 2)

    offsets = torch.arange(-_STEPS_EITHER_WAY, _STEPS_EITHER_WAY + 1.0)
    grid = torch.cartesian_prod(*[offsets] * len(usual)).view(-1, len(usual))
    best = usual
    for step in _STEPS:
        best = min(best + step * grid, key=loss)
    return best.exp()


def temperature_for(logits: Tensor, multilabel: bool, accuracy: float) -> float:
    """The one under which the mean confidence in these answers is `accuracy`."""
    low, high = _TEMPERATURES
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        confidence = confidence_of(probabilities_of(logits / middle, multilabel), multilabel).mean()
        if confidence > accuracy:
            low = middle
        else:
            high = middle
    return math.sqrt(low * high)
