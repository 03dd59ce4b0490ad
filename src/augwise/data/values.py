"""Bring decoded images of mixed depth and channel count into one store."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from augwise.data.pixels import PixelRange, Pixels

_PERCENTILES = (0.1, 99.9)
_SAMPLED_IMAGES, _SAMPLED_PIXELS = 1000, 1024
_DEEP_WHITE = np.iinfo(np.uint16).max


def common_channels(images: Sequence[np.ndarray]) -> int:
    """The commonest channel count. Gray mixed with colour counts as colour."""
    counts = Counter(image.shape[2] for image in images)
    if counts[3]:
        counts[3] += counts.pop(1, 0)
    return counts.most_common(1)[0][0]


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


def measure_range(images: Sequence[np.ndarray]) -> PixelRange:
    """Percentiles per channel, so that hot pixels darken nothing. RGB shares one range, to keep its hues."""
    channels = images[0].shape[2]
    rows = (image.reshape(-1, channels) for image in images[:: max(1, len(images) // _SAMPLED_IMAGES)])
    sample = np.concatenate([row[:: (len(row) // _SAMPLED_PIXELS) | 1] for row in rows]).astype(np.float64)
    finite = [band[np.isfinite(band)] for band in ([sample.ravel()] if channels == 3 else sample.T)]
    if images[0].dtype == np.float32 and all(b.size and b.min() >= 0 and 0.5 < b.max() <= 1 for b in finite):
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


def pack(images: Sequence[np.ndarray], value_range: PixelRange | None) -> Pixels:
    """8-bit and 16-bit sets keep their raw values. Any other is mapped to 16 bits through its range."""
    if value_range is None:
        return Pixels.from_images(images)
    if all(image.dtype == np.uint16 for image in images):
        return replace(Pixels.from_images(images), range=value_range)
    low, high = np.array([value_range.low, value_range.high])

    def deepen(image: np.ndarray) -> np.ndarray:
        unit = image / 255 if image.dtype == np.uint8 else np.nan_to_num((image - low) / (high - low))
        return np.rint(unit.clip(0, 1) * _DEEP_WHITE).astype(np.uint16)

    return Pixels.from_images([deepen(image) for image in images])
