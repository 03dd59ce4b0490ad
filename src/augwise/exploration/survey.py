"""One look at every image's pixels, for all that does not depend on the encoder: copies, blanks and blur."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from augwise.data.catalog import FULL_SIZE
from augwise.data.copies import find_copies, gray_square
from augwise.data.originals import Originals
from augwise.progress import Progress

_THUMBNAIL_PIXELS = 60_000_000  # of all thumbnails together, so that the page stays small enough to open
_SMALLEST_THUMBNAIL = 8
_LARGEST_THUMBNAIL = 96
_BLANK_SIZE = 32  # shrinking to this side averages the noise away
_BLANK_SPAN = 1.5  # a blank image's gray values, out of 255, then span at most this
# A blurred image has under this share of the median sharpness.
_BLURRED = 0.5
_JPEG_BLOCK = 8
_SIZE_PENALTY = 0.01  # an exponent: a copy of twice the side must show 1.4% more detail, or it was only enlarged


@dataclass(frozen=True)
class Survey:
    thumbnails: np.ndarray  # [image, size, size, RGB] of the whole image, squeezed into a square
    copies: list[np.ndarray]  # groups of images, the largest first
    spans: np.ndarray  # [image] from its darkest part to its brightest
    sharpness: np.ndarray  # [image] fine detail over coarser detail, which contrast does not change

    def blank(self) -> np.ndarray:
        """The flattest first."""
        ranking = self.spans.argsort(kind="stable")
        return ranking[self.spans[ranking] <= _BLANK_SPAN]

    def blurred(self) -> np.ndarray:
        """The most blurred first. Sharpness is judged against the other images, as every camera has its own."""
        ranking = self.sharpness.argsort(kind="stable")
        ranking = ranking[self.spans[ranking] > _BLANK_SPAN]
        sharpness = self.sharpness[ranking]
        return ranking[sharpness < _BLURRED * np.median(sharpness)] if len(ranking) else ranking


def survey_images(originals: Originals, native_shapes: np.ndarray, progress: Progress) -> Survey:
    count = len(originals)
    affordable = math.isqrt(_THUMBNAIL_PIXELS // count) // 8 * 8
    size = max(_SMALLEST_THUMBNAIL, min(affordable, _LARGEST_THUMBNAIL, int(native_shapes.max())))
    thumbnails = np.empty((count, size, size, 3), np.uint8)
    spans = np.empty(count)
    sharpness = np.empty(count)

    def measure(index: int, picture: Image.Image) -> None:
        thumbnails[index] = np.asarray(picture.resize((size, size), Image.Resampling.BICUBIC))
        spans[index] = np.ptp(gray_square(picture, _BLANK_SIZE))
        sharpness[index] = _sharpness(np.asarray(picture.convert("F")))

    firsts = find_copies(originals, np.arange(count), native_shapes, progress, measure)
    groups = np.split(firsts.argsort(kind="stable"), np.unique(firsts, return_counts=True)[1].cumsum()[:-1])
    copies = sorted((group for group in groups if len(group) > 1), key=len, reverse=True)
    return Survey(thumbnails, copies, spans, sharpness)


def _sharpness(gray: np.ndarray) -> float:
    from scipy.ndimage import gaussian_filter

    smooth = gaussian_filter(gray, 1)
    return float((gray - smooth).std() / ((smooth - gaussian_filter(gray, 2.5)).std() + 1e-3))


def identical(originals: Originals, group: np.ndarray) -> bool:
    """The images have the same pixels at full size, in every band."""
    first = originals.pixels(group[0], FULL_SIZE)
    return all(np.array_equal(first, originals.pixels(index, FULL_SIZE), equal_nan=True) for index in group[1:])


def best_first(originals: Originals, group: np.ndarray, native_shapes: np.ndarray) -> np.ndarray:
    """The copies, by how much detail they show when all are enlarged to the size of the largest."""
    areas = native_shapes[group].prod(axis=1, dtype=np.int64)
    details = np.empty(len(group))
    blockiness = np.empty(len(group))
    for place, index in enumerate(group):
        gray = originals.picture(index, FULL_SIZE).convert("F")
        scale = math.sqrt(areas.max() / areas[place])
        enlarged = gray.resize((round(scale * gray.width), round(scale * gray.height)), Image.Resampling.LANCZOS)
        details[place] = _mean_step(np.asarray(enlarged))
        blockiness[place] = _blockiness(np.asarray(gray))
    # Compressing again adds edges, which are no detail. Resizing hides them, so only copies of one size are compared.
    added_blockiness = blockiness / [blockiness[areas == area].min() for area in areas]
    quality = details / added_blockiness / areas**_SIZE_PENALTY
    return group[np.argsort(-quality, kind="stable")]


def _mean_step(gray: np.ndarray, spacing: int = 1) -> float:
    """The mean difference across every `spacing`-th border between rows, plus that between columns."""
    steps = [np.abs(np.diff(each, axis=0)[spacing - 1 :: spacing]) for each in (gray, gray.T)]
    return sum(float(each.mean()) for each in steps if each.size)


def _blockiness(gray: np.ndarray) -> float:
    """How much larger the steps are between JPEG's blocks than elsewhere. It is 1 for an image that has no blocks."""
    return max(1.0, _mean_step(gray, _JPEG_BLOCK) / (_mean_step(gray) + 1e-6))
