"""Features that may be more than memory holds. They are mapped from a file, and worked on in chunks of rows."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.storage.scratch import large_array

ROWS = 8192


def empty(*shape: int) -> Tensor:
    return torch.from_numpy(large_array(*shape))


def rows_of(features: Tensor, indices: np.ndarray) -> Tensor:
    chosen = empty(len(indices), *features.shape[1:])
    for first in range(0, len(indices), ROWS):
        chosen[first : first + ROWS] = features[indices[first : first + ROWS]]
    return chosen
