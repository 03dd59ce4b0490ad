"""Copies of one image, also when resized or compressed again.

Embeddings cannot tell a copy from a look-alike, so they play no part. Tiny gray sketches propose pairs, and the pixels
of each pair decide.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from functools import lru_cache, partial

import numpy as np
import torch
from PIL import Image

from augwise.data.imageset import evenly_spaced
from augwise.exploration.neighbours import nearest_neighbours
from augwise.exploration.originals import FULL_SIZE, Originals
from augwise.exploration.survey import SURVEY_SIZE, Survey, gray_square
from augwise.progress import Progress

_COMPONENTS, _SKETCHES_TO_FIT, _CANDIDATES = 64, 5000, 8
# A pair is compared if its sketches have this cosine, or if it is among this many closest pairs.
_LEAST_COSINE, _ALWAYS_COMPARED = 0.8, 300
# An image is given up after this many pairs that were no copies, which keeps the work linear in the images.
_MOST_MISSES = 3
# What JPEG at quality 25 and resizing do to an image stays within these. See `same_picture`.
_COLOUR_SHIFT, _LEAST_CORRELATION, _BROAD_CHANGE, _FINE_CHANGE = 12, 0.7, 0.24, 0.7


def find_duplicates(
    originals: Originals, survey: Survey, native_shapes: np.ndarray, progress: Progress
) -> list[np.ndarray]:
    """Groups of images, the largest group first. In each, the image with the most pixels comes first."""
    from scipy.cluster.hierarchy import DisjointSet

    _, distinct, copy_of = np.unique(survey.digests, return_index=True, return_inverse=True)
    groups = DisjointSet(range(len(originals)))
    for index, first in enumerate(distinct[copy_of].tolist()):
        groups.merge(index, first)
    distinct.sort()
    pairs = distinct[_likely_pairs(survey.sketches[distinct])].tolist()
    picture, misses = lru_cache(512)(partial(originals.picture, size=SURVEY_SIZE)), Counter[int]()
    with progress.task("Comparing likely copies", len(pairs)) as advance:
        for pair in pairs:
            if not groups.connected(*pair) and min(misses[index] for index in pair) < _MOST_MISSES:
                if same_picture(picture(pair[0]), picture(pair[1]), int(native_shapes[pair].min())):
                    groups.merge(*pair)
                else:
                    misses.update(pair)
            advance()
    areas = native_shapes.prod(axis=1)
    found = [sorted(group, key=lambda index: (-areas[index], index)) for group in groups.subsets() if len(group) > 1]
    return [np.array(group) for group in sorted(found, key=lambda group: (-len(group), group[0]))]


def identical(originals: Originals, survey: Survey, group: np.ndarray) -> bool:
    """The images have the same pixels at full size, in every band."""
    if len(np.unique(survey.digests[group])) > 1:
        return False
    images = (originals.pixels(index, FULL_SIZE) for index in group)
    return len({(pixels.shape, hashlib.blake2b(pixels.tobytes()).digest()) for pixels in images}) == 1


def _likely_pairs(sketches: np.ndarray) -> np.ndarray:
    """[pair, 2], the closest first. Whitening plays down what all images share, such as a part's outline."""
    sketches = sketches - sketches.mean(axis=1, keepdims=True)
    sketches /= np.linalg.norm(sketches, axis=1, keepdims=True) + 1e-6
    _, strengths, axes = np.linalg.svd(evenly_spaced(sketches, _SKETCHES_TO_FIT), full_matrices=False)
    kept = min(_COMPONENTS, 2 + len(sketches) // 4)
    whitened = sketches @ axes[:kept].T / (strengths[:kept] + 0.01 * strengths[0] + 1e-6)
    cosines, neighbours = nearest_neighbours(torch.from_numpy(whitened), _CANDIDATES)
    pairs = np.stack([np.indices(neighbours.shape)[0].ravel(), neighbours.ravel()], axis=1)
    pairs, first = np.unique(np.sort(pairs), axis=0, return_index=True)
    cosines = cosines.ravel()[first]
    return pairs[np.argsort(-cosines, kind="stable")[: max(_ALWAYS_COMPARED, int((cosines >= _LEAST_COSINE).sum()))]]


def same_picture(first: Image.Image, second: Image.Image, native_size: int) -> bool:
    """They differ nowhere by more than compression would explain. `native_size` is the shortest side of their files."""
    from scipy.ndimage import gaussian_filter, uniform_filter

    colours = [np.asarray(picture.resize((4, 4), Image.Resampling.BILINEAR), float) for picture in (first, second)]
    if np.abs(colours[0] - colours[1]).max() > _COLOUR_SHIFT:
        return False
    # Resizing and compression spoil the finest detail, so at most half of the smaller file's resolution is compared.
    size = int(np.clip(native_size // 2, 16, SURVEY_SIZE // 2))
    grays = [gray_square(picture, size) for picture in (first, second)]
    details = [gray - gaussian_filter(gray, 2) for gray in grays]
    energy = (details[0] ** 2 + details[1] ** 2) / 2
    # Two plain images differ little, but what detail they have is unrelated.
    if (details[0] * details[1]).sum() <= _LEAST_CORRELATION * energy.sum():
        return False
    # Two parts of one make share most detail, but differ somewhere. Compression errs most where the image is busy,
    # and its errors average out as a large file is shrunk.
    busy = np.sqrt(uniform_filter(energy, 8).clip(0))
    difference = (grays[0] - grays[1]) / np.clip(2 * size / native_size, 0.6, 1)
    broad, fine = (np.abs(gaussian_filter(difference, sigma)) for sigma in (2, 0.7))
    return bool((broad <= _BROAD_CHANGE * (busy + 10)).all() and (fine <= _FINE_CHANGE * (busy + 8)).all())
