"""The constants of the ops, which both renderers must share."""

from __future__ import annotations

from functools import cache

import numpy as np

from augwise.views.draw import hashed_uniform

# Positions in a jitter row's factors, and the values of its order.
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

NOISE_TABLE_SIZE = 1 << 20
# Optical density is infinite at black, so darker values count as this one.
DARKEST = np.float32(1 / 255)
# The optical densities, in RGB, of haematoxylin, eosin and DAB (Ruifrok and Johnston 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


def luminance_weights(channels: int) -> np.ndarray:
    """torchvision's weights for RGB; for any other bands, their mean."""
    return np.array([0.2989, 0.587, 0.114] if channels == 3 else [1 / channels] * channels, np.float32)


def blur_radius(size: int) -> int:
    """The odd kernel of about a tenth of the view size: 3 at 32 px, 23 at 224 px."""
    return max(1, size // 20)


def texture_dilation(size: int) -> int:
    """The distance between the taps, so that the new texture is about as coarse at every size."""
    return max(1, size // 56)


def texture_kernels(rows: np.ndarray, channels: int) -> np.ndarray:
    """[view, output, input, 3, 3]: the identity, plus normal taps that sum to zero for each pair of channels."""
    positions = (rows["start"][:, None] + np.arange(9 * channels**2)) % NOISE_TABLE_SIZE
    taps = noise_table()[positions].reshape(-1, channels, channels, 3, 3)
    taps -= taps.mean(axis=(3, 4), keepdims=True)
    taps *= rows["strength"].reshape(-1, 1, 1, 1, 1) / np.float32(3 * channels**0.5)
    taps[..., 1, 1] += np.eye(channels, dtype=np.float32)
    return taps


def stain_maps(rows: np.ndarray) -> np.ndarray:
    """[view, output, (red, green, blue, 1)]: the change of the stains, as an affine map of the logarithm of RGB."""
    mixes = _STAINS.T * rows["scales"][:, None] @ np.linalg.inv(_STAINS.T)
    return np.concatenate([mixes, -(rows["shifts"] @ _STAINS)[..., None]], axis=2).astype(np.float32)


def kept_channels(rows: np.ndarray, channels: int) -> np.ndarray:
    """[view, channel]: 1 or 0. The luckiest channel always stays."""
    luck = rows["luck"][:, :channels]
    return ((luck >= 0) | (luck == luck.max(axis=1, keepdims=True))).astype(np.float32)


@cache
def noise_table() -> np.ndarray:
    """Standard normal numbers. A view reads a run of them, so every device adds the same noise."""
    radius, angle = hashed_uniform("noise", np.arange(2 * NOISE_TABLE_SIZE)).reshape(2, -1)
    return (np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)).astype(np.float32)
