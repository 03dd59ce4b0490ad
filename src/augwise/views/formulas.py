"""The constants of the ops, which both renderers must share."""

from __future__ import annotations

from functools import cache

import numpy as np

from augwise.views.draw import hashed_uniform

# Positions in a jitter row's factors, and the values of its order.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

NOISE_TABLE_SIZE = 1 << 20


def luminance_weights(channels: int) -> np.ndarray:
    """torchvision's weights for RGB; for any other bands, their mean."""
    return np.array([0.2989, 0.587, 0.114] if channels == 3 else [1 / channels] * channels, np.float32)


def blur_radius(size: int) -> int:
    """The odd kernel of about a tenth of the side: 3 at 32 px, 23 at 224 px."""
    return max(1, size // 20)


@cache
def noise_table() -> np.ndarray:
    """Standard normal numbers. A view reads a run of them, so every device adds the same noise."""
    radius, angle = hashed_uniform("noise", np.arange(2 * NOISE_TABLE_SIZE)).reshape(2, -1)
    return (np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)).astype(np.float32)
