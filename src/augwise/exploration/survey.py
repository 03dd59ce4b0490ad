"""One look at every image's pixels, for all that does not depend on the encoder."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from augwise.data.cache.scan import in_parallel
from augwise.exploration.originals import Originals
from augwise.progress import Progress

SURVEY_SIZE = 128
_SKETCH = 16  # the side of the gray copy that proposes duplicates
_IMAGES_PER_JOB = 32
_THUMBNAIL_PIXELS = 60_000_000  # of all thumbnails together, so that the page stays small enough to open
_SMALLEST_THUMBNAIL = 8
_LARGEST_THUMBNAIL = 96
_BLANK_SIZE = 32  # shrinking to this side averages the noise away
_BLANK_SPAN = 1.5  # a blank image's gray values, out of 255, then span at most this
# A blurred image has under this share of the median sharpness.
_BLURRED = 0.5


@dataclass(frozen=True)
class Survey:
    thumbnails: np.ndarray  # [image, size, size, RGB] of the whole image, squeezed into a square
    sketches: np.ndarray  # [image, side, side] of a tiny gray copy
    digests: np.ndarray  # [image] a hash of the picture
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
    survey = Survey(
        thumbnails=np.empty((count, size, size, 3), np.uint8),
        sketches=np.empty((count, _SKETCH, _SKETCH), np.float32),
        digests=np.empty(count, "V16"),
        spans=np.empty(count),
        sharpness=np.empty(count),
    )

    def measure(indices: range) -> int:
        for index in indices:
            picture = originals.picture(index, SURVEY_SIZE)
            survey.thumbnails[index] = picture.resize((size, size), Image.Resampling.BICUBIC)
            survey.sketches[index] = gray_square(picture, _SKETCH)
            survey.digests[index] = hashlib.blake2b(picture.tobytes(), digest_size=16).digest()
            survey.spans[index] = np.ptp(gray_square(picture, _BLANK_SIZE))
            survey.sharpness[index] = _sharpness(np.asarray(picture.convert("F")))
        return len(indices)

    jobs = [range(count)[first : first + _IMAGES_PER_JOB] for first in range(0, count, _IMAGES_PER_JOB)]
    with progress.task("Looking at the pixels", count) as advance:
        for done in in_parallel(measure, jobs):
            advance(done)
    return survey


def gray_square(picture: Image.Image, size: int) -> np.ndarray:
    return np.asarray(picture.convert("F").resize((size, size), Image.Resampling.BILINEAR))


def _sharpness(gray: np.ndarray) -> float:
    from scipy.ndimage import gaussian_filter

    smooth = gaussian_filter(gray, 1)
    return float((gray - smooth).std() / ((smooth - gaussian_filter(gray, 2.5)).std() + 1e-3))
