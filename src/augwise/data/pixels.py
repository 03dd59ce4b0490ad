"""Raw pixels of images that differ in shape, depth and channels, and the range that maps them to 0..1."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from augwise.errors import InputError

MAX_CHANNELS = 16

_PERCENTILES = (0.1, 99.9)
_SAMPLED_PIXELS = 1024
_DEEP_WHITE = np.iinfo(np.uint16).max
# White in floats, and in 8, 12 and 16 bits.
WHITES = np.array([1, 255, 4095, _DEEP_WHITE])
# Resizing and sharpening push floats a little past 1.
FLOAT_OVERSHOOT = 2
# The gain of a deep image whose values are those of an 8-bit one.
AS_EIGHT_BITS = 0.0


@dataclass(frozen=True)
class PixelRange:
    """Per channel, the raw values that become 0 and 1. Values outside are clipped."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def full(cls, dtype: np.dtype, channels: int) -> PixelRange:
        return cls((0.0,) * channels, (float(np.iinfo(dtype).max),) * channels)

    @classmethod
    def parse(cls, text: str, channels: int) -> PixelRange:
        """From what `--read range` was given."""
        try:
            low, high = np.broadcast_to(np.array([pair.split(":") for pair in text.split("/")], float), (channels, 2)).T
        except ValueError:
            low = high = np.zeros(1)
        if not (np.isfinite([low, high]).all() and (low < high).all()):
            raise InputError(
                f"Cannot understand --read range={text}. Write LOW:HIGH, as in range=0:4095, or such a pair for each "
                f"of the model's {channels} channels, joined by /."
            )
        return cls(tuple(low.tolist()), tuple(high.tolist()))

    def __str__(self) -> str:
        """As `parse` takes it."""
        pairs = [f"{low:g}:{high:g}" for low, high in zip(self.low, self.high, strict=True)]
        return "/".join(pairs if len(set(pairs)) > 1 else pairs[:1])


@dataclass(frozen=True)
class Pixels:
    """Images in one flat uint8 or uint16 buffer, each laid out as [height, width, channel]."""

    buffer: np.ndarray
    offsets: np.ndarray  # [image] int64
    shapes: np.ndarray  # [image, (height, width)] int64
    channels: int
    range: PixelRange
    # If not 0, a stylised copy of each image lies this much further on in the buffer.
    copy_offset: int = 0

    @classmethod
    def from_array(cls, images: np.ndarray) -> Pixels:
        """Wrap [image, height, width, channel], without a copy where it is contiguous."""
        count, height, width, channels = images.shape
        return cls(
            buffer=np.ascontiguousarray(images).reshape(-1),
            offsets=np.arange(count, dtype=np.int64) * (height * width * channels),
            shapes=np.tile(np.array([height, width], np.int64), (count, 1)),
            channels=channels,
            range=PixelRange.full(images.dtype, channels),
        )

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray]) -> Pixels:
        """Pack [height, width, channel] arrays of one type and channel count."""
        sizes = np.array([image.size for image in images], np.int64)
        channels = images[0].shape[2]
        return cls(
            buffer=np.concatenate([image.reshape(-1) for image in images]),
            offsets=np.cumsum(sizes) - sizes,
            shapes=np.array([image.shape[:2] for image in images], np.int64),
            channels=channels,
            range=PixelRange.full(images[0].dtype, channels),
        )

    def __len__(self) -> int:
        return len(self.offsets)

    def select(self, indices: np.ndarray) -> Pixels:
        """These images, sharing the buffer."""
        return replace(self, offsets=self.offsets[indices], shapes=self.shapes[indices])

    def compact(self) -> Pixels:
        """The same images in a buffer that holds nothing else."""
        if self.shapes.prod(axis=1).sum() * self.channels == self.buffer.size - self.copy_offset:
            return self
        if not self.copy_offset:
            return self._packed()
        copies = replace(self, offsets=self.offsets + self.copy_offset)
        return self.with_copies([copies.image(i) for i in range(len(self))])

    def with_copies(self, copies: Sequence[np.ndarray]) -> Pixels:
        """Add one copy of each image, of the same shape and type."""
        packed = self._packed()
        buffer = np.concatenate([packed.buffer, *(copy.reshape(-1) for copy in copies)])
        return replace(packed, buffer=buffer, copy_offset=len(packed.buffer))

    def _packed(self) -> Pixels:
        return replace(Pixels.from_images([self.image(i) for i in range(len(self))]), range=self.range)

    def image(self, index: int) -> np.ndarray:
        height, width = self.shapes[index]
        start = self.offsets[index]
        return self.buffer[start : start + height * width * self.channels].reshape(height, width, -1)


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
