"""Images as a person should see them: read from their source, whatever size and bands the encoder was given."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image

from augwise.data.catalog import Catalog, UnreadableError
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.values import measure_range, with_channels
from augwise.errors import AugwiseError

FULL_SIZE = 1 << 20
_IMAGES_FOR_RANGE, _SIZE_FOR_RANGE = 100, 64
_STRETCH_PERCENTILES = (0.5, 99.5)


class Originals:
    """Numbers the images as `images` does, which leaves out the catalogue's unreadable files."""

    def __init__(self, catalog: Catalog, images: ImageSet) -> None:
        places = {path: place for place, path in enumerate(catalog.ids)}
        self._catalog, self._places = catalog, [places[path] for path in images.ids]
        self.index_of = {path: index for index, path in enumerate(images.ids)}
        sampled = evenly_spaced(np.arange(len(images)), _IMAGES_FOR_RANGE)
        sample = [self.pixels(index, _SIZE_FOR_RANGE) for index in sampled]
        self.bands = max(pixels.shape[2] for pixels in sample)
        # One range for all, so that a dark image looks darker than a bright one.
        deep = [with_channels(pixels, self.bands) for pixels in sample if pixels.dtype != np.uint8]
        self.deep = bool(deep)
        self._range = measure_range(deep) if deep else None

    def __len__(self) -> int:
        return len(self._places)

    def pixels(self, index: int, size: int) -> np.ndarray:
        """[height, width, band] in the file's own units, with a short side of at most `size`."""
        place = self._places[index]
        try:
            return self._catalog.decode(place, size).pixels
        except UnreadableError as error:
            raise AugwiseError(f"{self._catalog.ids[place]} can no longer be read: {error}. Restore it.") from None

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
