"""Fit each part's projection, and weigh the parts, without labels."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from augwise.adaptation.projection import Components, neighbours_of
from augwise.models.backbones.joined import Projection, join

_LAYER_COMPONENTS, _SPECIALIST_COMPONENTS = 256, 128
# Between these spreads, the frozen part's weight goes between these values. The inner layers' weight is 1.
_SPREADS, _FROZEN_WEIGHTS = (0.55, 0.85), (0.3, 3.0)
FAMILIAR_SPREAD = sum(_SPREADS) / 2  # where the frozen part weighs about as much as the inner layers
_SPECIALIST_WEIGHT = 0.5
# A projection fitted on few images misses much, so with this many the frozen part weighs at least 1.
_FEW_IMAGES = 80
# Most of what a teacher loses is colour, so with gray images it keeps this weight however it crowds them.
_GRAY_FROZEN_WEIGHT = 1.0


def spread(embeddings: Tensor) -> float:
    """The share of a unit embedding that differs between the images.

    A pretrained model spreads out images like those it learnt from (0.86 for DINOv2 on flowers), and crowds
    unfamiliar ones together (0.07 on blood cells). So it says how far the model's own embedding can be trusted.
    """
    return 1 - float(normalize(embeddings).mean(dim=0).square().sum())


def fit_projections(
    teacher: Tensor, frozen_dim: int, specialist: Tensor | None = None, *, gray: bool = False
) -> dict[str, Projection]:
    """From the features of the same images: the teacher's, whose first `frozen_dim` are its own embedding."""
    frozen = teacher[:, :frozen_dim]
    trust = float(np.exp(np.interp(spread(frozen), _SPREADS, np.log(_FROZEN_WEIGHTS))))
    weight = min(max(trust, _FEW_IMAGES / len(frozen), _GRAY_FROZEN_WEIGHT * gray), _FROZEN_WEIGHTS[1])
    parts = {"frozen": Projection(frozen.mean(dim=0), None, weight)}
    layers = Components.of(teacher, _LAYER_COMPONENTS)
    own = None if specialist is None else Components.of(specialist, _SPECIALIST_COMPONENTS)
    embeddings = layers.evened()
    for _ in range(2):  # better embeddings find better neighbours
        neighbours = neighbours_of(embeddings)
        parts["layers"] = layers.projection(neighbours)
        if own:
            parts["specialist"] = own.projection(neighbours, _SPECIALIST_WEIGHT)
        embeddings = join(parts, teacher, specialist)
    return parts
