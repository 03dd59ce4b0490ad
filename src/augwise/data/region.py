"""A part of every image that a model ignores, such as the margin beside a cloth or a camera's printed date."""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field


class Region(BaseModel):
    """A mask for images of one size. It is stretched over an image of any other."""

    model_config = ConfigDict(frozen=True)

    png: str = Field(repr=False)  # of one bit, in base64

    @classmethod
    def of(cls, ignored: np.ndarray) -> Region:
        content = io.BytesIO()
        Image.fromarray(ignored).save(content, "PNG")
        return cls(png=base64.b64encode(content.getvalue()).decode())

    @property
    def ignored(self) -> np.ndarray:
        """[height, width] bool, at its own size."""
        return _decoded(self.png)

    @property
    def name(self) -> str:
        """For the name of a cache."""
        return f"{zlib.crc32(self.png.encode()):08x}"

    def __str__(self) -> str:
        return f"{self.ignored.mean():.1%} of each image"

    def mask(self, shape: Sequence[int]) -> np.ndarray:
        """[height, width] bool: the pixels of such an image, or the cells of such a map, whose middle is ignored."""
        ignored = self.ignored
        for axis, (own, length) in enumerate(zip(ignored.shape, shape, strict=False)):
            if own != length:
                ignored = ignored.take((2 * np.arange(length) + 1) * own // (2 * length), axis)
        return ignored

    def blank(self, pixels: np.ndarray) -> np.ndarray:
        """An image [height, width, channel], with the mean of its other pixels in the region.

        A fixed colour would hide a change of light from the test for drift, and make a hard edge.
        """
        ignored = np.broadcast_to(self.mask(pixels.shape)[..., None], pixels.shape)
        is_float = pixels.dtype.kind == "f"
        counted = ~ignored & np.isfinite(pixels) if is_float else ~ignored
        sums = np.where(counted, pixels, 0).sum(axis=0, dtype=np.float64).sum(axis=0)
        mean = sums / counted.sum(axis=0).sum(axis=0).clip(min=1)
        return np.where(ignored, (mean if is_float else np.rint(mean)).astype(pixels.dtype), pixels)


@lru_cache(maxsize=4)
def _decoded(png: str) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])) != 0
