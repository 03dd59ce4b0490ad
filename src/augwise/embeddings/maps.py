"""Maps [image, rows, columns], which give a number to each patch of a whole image."""

from __future__ import annotations

import numpy as np
from torch import Tensor


def hottest_points(maps: Tensor, native_shapes: np.ndarray) -> np.ndarray:
    """[image, (x, y)]: the middle of each map's highest patch, in the pixels of the upright file."""
    rows, columns = np.unravel_index(maps.flatten(1).argmax(dim=1).numpy(), maps.shape[1:])
    x = (columns + 0.5) / maps.shape[2] * native_shapes[:, 1]
    y = (rows + 0.5) / maps.shape[1] * native_shapes[:, 0]
    return np.stack([x, y], axis=1).astype(np.int64)
