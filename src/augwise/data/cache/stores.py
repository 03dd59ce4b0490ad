"""What hands out an ImageSet's pixels: a buffer that is ready to render from, or a function that makes each image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from augwise.data.cache.pixel_cache import DTYPES, MemoryCache
from augwise.data.cache.scan import Scan, in_parallel
from augwise.data.pixels import PixelRange, Pixels
from augwise.data.reading import Conversion
from augwise.data.values import deepened, with_channels

_IMAGES_PER_JOB = 16
# More of a scene than this is fetched a batch at a time, so that memory does not grow with the scene.
_MOST_BYTES_OF_TILES = 32e6


@dataclass(frozen=True)
class LazyPixels:
    """For images that must be decoded or converted, and are too many to hold."""

    image: Callable[[int], np.ndarray]
    shapes: np.ndarray
    channels: int
    range: PixelRange

    def select(self, indices: np.ndarray) -> Pixels:
        jobs = [indices[first : first + _IMAGES_PER_JOB] for first in range(0, len(indices), _IMAGES_PER_JOB)]
        fetch = in_parallel if len(jobs) > 1 else map
        parts = fetch(lambda job: [self.image(index) for index in job], jobs)
        return replace(Pixels.from_images([image for part in parts for image in part]), range=self.range)


def build_store(found: Scan, kept: np.ndarray, conversion: Conversion, gains: np.ndarray) -> Pixels | LazyPixels:
    """8-bit and 16-bit sets keep their raw values. Any other is mapped to 16 bits, through its gains and its range."""
    records = found.records[kept]
    shapes = records["shape"].astype(np.int64)
    channels = conversion.channels
    assert channels is not None
    deep = bool(records["dtype"].any())
    dtype = np.dtype(np.uint16 if deep else np.uint8)
    full_range = PixelRange.full(dtype, channels)
    value_range = conversion.value_range if deep and conversion.value_range else full_range
    raw = bool((records["dtype"] == DTYPES.index(dtype)).all() and (gains == 1).all())
    stored_range = value_range if raw else full_range
    size = shapes.prod(axis=1).sum() * channels * dtype.itemsize
    in_batches = found.catalog.parts is not None and size > _MOST_BYTES_OF_TILES
    if raw and not in_batches and (records["channels"] == channels).all() and (records["offset"] >= 0).all():
        buffer = found.buffer[: len(found.buffer) // 4 * 4].view(dtype)
        return Pixels(buffer, records["offset"] // dtype.itemsize, shapes, channels, stored_range)

    def image(index: int) -> np.ndarray:
        pixels = with_channels(found.image(kept[index]), channels)
        return pixels if raw else deepened(pixels, value_range, gains[index])

    store = LazyPixels(image, shapes, channels, stored_range)
    # Packing holds the images twice for a moment.
    small = MemoryCache().has_room(2 * size) and not in_batches
    return store.select(np.arange(len(kept))) if small else store
