"""Can the embeddings tell which patient, slide or scene an image is from? A probe might learn just that."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from augwise.data.imageset import NO_LABEL
from augwise.data.neighbours import nearest
from augwise.diagnosis.results import Shortcut

_FEWEST_IMAGES = 10


def measure_shortcut(features: Tensor, groups: np.ndarray, classes: np.ndarray | None) -> Shortcut | None:
    """None if too few of the images have another of their group beside them."""
    rows = np.flatnonzero(groups != NO_LABEL)
    features, groups = features[rows], groups[rows]
    sizes = np.bincount(groups)[groups]
    if (judged := sizes > 1).sum() < _FEWEST_IMAGES or sizes[0] == len(groups):
        return None
    found = nearest(features, features, 2)[1].numpy()
    neighbours = np.where(found[:, 0] == np.arange(len(found)), found[:, 1], found[:, 0])
    # An encoder that knew the class and nothing more would find any image of that class.
    classes = np.zeros_like(groups) if classes is None else classes[rows] - NO_LABEL
    pairs = np.unique(groups * (classes.max() + 1) + classes, return_inverse=True)[1]
    chances = (np.bincount(pairs)[pairs] - 1) / np.maximum(np.bincount(classes)[classes] - 1, 1)
    return Shortcut(
        accuracy=(groups[neighbours] == groups)[judged].mean(),
        chance=chances[judged].mean(),
        groups=len(np.unique(groups[judged])),
        images=judged.sum(),
    )
