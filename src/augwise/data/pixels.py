"""Raw pixels of images that differ in shape, and the range that maps them to 0..1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from augwise.errors import InputError

MAX_CHANNELS = 16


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
