"""Bring decoded images of mixed depth and channel count into one store."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from augwise.data.pixels import PixelRange

_PERCENTILES = (0.1, 99.9)
_SAMPLED_PIXELS = 1024
_DEEP_WHITE = np.iinfo(np.uint16).max
# White in floats, and in 8, 12 and 16 bits.
WHITES = np.array([1, 255, 4095, _DEEP_WHITE])
# Resizing and sharpening push floats a little past 1.
FLOAT_OVERSHOOT = 2
# The gain of a deep image whose values are those of an 8-bit one.
AS_EIGHT_BITS = 0.0


def common_channels(channels: np.ndarray) -> int:
    """The commonest of the images' channel counts. Gray mixed with colour counts as colour."""
    if 3 in channels:
        channels = np.where(channels == 1, 3, channels)
    return int(np.bincount(channels).argmax())


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Too few channels are repeated in order. Too many are averaged in runs; RGB to gray is the luminance."""
    found = image.shape[2]
    if found <= channels:
        return image if found == channels else image[..., np.arange(channels) * found // channels]
    if (found, channels) == (3, 1):
        means = image @ np.array([[0.299], [0.587], [0.114]], np.float32)
    else:
        means = np.stack([run.mean(axis=2) for run in np.array_split(image, channels, axis=2)], axis=2)
    return means if image.dtype == np.float32 else np.rint(means).astype(image.dtype)


def measure_range(images: Iterable[np.ndarray]) -> PixelRange:
    """Percentiles per channel, so that hot pixels darken nothing. RGB shares one range, to keep its hues."""
    rows = (image.reshape(-1, image.shape[2]) for image in images)
    parts = [row[:: (len(row) // _SAMPLED_PIXELS) | 1].copy() for row in rows]
    sample = np.concatenate(parts).astype(np.float64)
    channels = sample.shape[1]
    bands = [sample.ravel()] if channels == 3 else sample.T
    finite = [band[np.isfinite(band)] for band in bands]
    if parts[0].dtype == np.float32 and all(b.size and b.min() >= 0 and 0.5 < b.max() <= 1 for b in finite):
        return PixelRange((0.0,) * channels, (1.0,) * channels)  # already scaled
    low, high = zip(*map(_limits, finite), strict=True)
    return PixelRange(low * (channels // len(low)), high * (channels // len(high)))


def _limits(band: np.ndarray) -> tuple[float, float]:
    if not band.size:
        return 0.0, 1.0
    low, high = np.percentile(band, _PERCENTILES)
    if low == high:  # a few bright spots on a flat background
        low, high = band.min(), band.max()
    return float(low), float(high if high > low else low + max(1, abs(low)))


def gains_to_sixteen_bits(peaks: np.ndarray, is_float: np.ndarray, guessed: bool) -> np.ndarray:
    """[image], where no range is known. A `guessed` white is the lowest usual one that holds the largest value."""
    if not guessed:
        return np.where(is_float, _DEEP_WHITE, 1.0)
    whites = WHITES[np.searchsorted(WHITES, peaks).clip(1, len(WHITES) - 1)]
    whites[is_float & (peaks < FLOAT_OVERSHOOT)] = 1
    return _DEEP_WHITE / whites


def deepened(image: np.ndarray, value_range: PixelRange, gain: float) -> np.ndarray:
    """As uint16, from black to white. An 8-bit image among deep ones keeps its own range."""
    low, high = np.array([value_range.low, value_range.high])
    shallow = image.dtype == np.uint8 or gain == AS_EIGHT_BITS
    unit = image / 255 if shallow else np.nan_to_num((image * np.float64(gain) - low) / (high - low))
    return np.rint(unit.clip(0, 1) * _DEEP_WHITE).astype(np.uint16)
