"""Images as a person should see them: read from their source, whatever size and bands the encoder was given."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from augwise.data.catalog import UnreadableError
from augwise.data.imageset import evenly_spaced
from augwise.data.parallel import in_threads
from augwise.data.pixels import measure_range, with_channels
from augwise.errors import AugwiseError

_IMAGES_FOR_RANGE = 48  # the labelling page waits for them, and each may be a large file
_SIZE_FOR_RANGE = 64
_STRETCH_PERCENTILES = (0.5, 99.5)


class Originals:
    """`decode` gives the pixels of an image by its place in `ids`, with a short side of at most the given size."""

    def __init__(self, ids: Sequence[str], decode: Callable[[int, int], np.ndarray]) -> None:
        self.index_of = {path: index for index, path in enumerate(ids)}
        self._ids = ids
        self._decode = decode
        sampled = evenly_spaced(np.arange(len(ids)), _IMAGES_FOR_RANGE).tolist()
        sample = [pixels for pixels in in_threads(self._small_if_readable, sampled) if pixels is not None]
        self.bands = max((pixels.shape[2] for pixels in sample), default=3)
        # One range for all, so that a dark image looks darker than a bright one.
        deep = [with_channels(pixels, self.bands) for pixels in sample if pixels.dtype != np.uint8]
        self.deep = bool(deep)
        self._range = measure_range(deep) if deep else None

    def __len__(self) -> int:
        return len(self._ids)

    def _small_if_readable(self, index: int) -> np.ndarray | None:
        try:
            return self._decode(index, _SIZE_FOR_RANGE)
        except UnreadableError:
            return None

    def pixels(self, index: int, size: int) -> np.ndarray:
        """[height, width, band] in the file's own units, with a short side of at most `size`."""
        try:
            return self._decode(int(index), size)
        except UnreadableError as error:
            raise AugwiseError(f"{self._ids[index]} cannot be read: {error}. Restore it.") from None

    def picture(self, index: int, size: int, bands: Sequence[int] = (), stretch: bool = False) -> Image.Image:
        """In 8-bit RGB, from one of the `bands` or three. With `stretch`, the image's own values span black to white.

        By default a fourth band is left out, as it mostly follows RGB, and more are averaged in three runs.
        """
        pixels = self.pixels(index, size)
        if pixels.dtype != np.uint8:
            pixels = with_channels(pixels, self.bands)
            value_range = self._range or measure_range([pixels])
            low, high = np.array([value_range.low, value_range.high], np.float32)
            pixels = np.nan_to_num(255 * (pixels - low) / (high - low), posinf=255, neginf=0)
        if bands:
            pixels = with_channels(pixels, self.bands)[..., list(bands)]
        shown = with_channels(pixels[..., :3] if pixels.shape[2] == 4 else pixels, 3)
        if stretch:
            low, high = np.percentile(shown, _STRETCH_PERCENTILES)
            shown = 255 * (shown - low) / (high - low) if high > low else shown
        return Image.fromarray(shown if shown.dtype == np.uint8 else np.rint(shown.clip(0, 255)).astype(np.uint8))
