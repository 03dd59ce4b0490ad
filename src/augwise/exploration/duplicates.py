"""Copies of one image, also when resized, compressed again, flipped or turned by quarters.

Embeddings cannot tell a copy from a look-alike, so they play no part. Tiny gray sketches propose pairs, and the pixels
of each pair decide.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from PIL import Image

from augwise.data.imageset import evenly_spaced
from augwise.embeddings.chunks import ROWS
from augwise.embeddings.neighbours import nearest_others
from augwise.exploration.originals import FULL_SIZE, Originals
from augwise.exploration.survey import SURVEY_SIZE, Survey, gray_square
from augwise.progress import Progress

_ORIENTATIONS = 8  # four quarter turns, each also mirrored
_COMPONENTS = 64  # of a sketch: the finer ones are mostly compression noise
_SKETCHES_TO_FIT = 5000  # enough to find those components
_CANDIDATES = 8  # neighbours of each sketch that may be its copies
_LEAST_COSINE = 0.8  # pairs of sketches that are this close are compared pixel by pixel
_ALWAYS_COMPARED = 300  # and so are this many of the closest, since few images whiten poorly
_MOST_MISSES = 3  # an image is given up after this many pairs that were no copies, which keeps the work linear

# What JPEG at quality 25 and resizing do to an image stays within these four.
_COLOUR_SHIFT = 12  # of 255, in any sixteenth of the image
_LEAST_CORRELATION = 0.7  # of the detail
_BROAD_CHANGE = 0.24  # of the local contrast, over a few pixels
_FINE_CHANGE = 0.7  # of the local contrast, at one pixel

_JPEG_BLOCK = 8
_SIZE_PENALTY = 0.01  # an exponent: a copy of twice the side must show 1.4% more detail, or it was only enlarged


def find_duplicates(
    originals: Originals, survey: Survey, native_shapes: np.ndarray, progress: Progress
) -> list[np.ndarray]:
    """Groups of images, the largest group first."""
    from scipy.cluster.hierarchy import DisjointSet

    _, distinct, copy_of = np.unique(survey.digests, return_index=True, return_inverse=True)
    groups = DisjointSet(range(len(originals)))
    for index, first in enumerate(distinct[copy_of].tolist()):
        groups.merge(index, first)

    distinct.sort()
    pairs, orientations = _likely_pairs(survey.sketches[distinct])
    picture = lru_cache(512)(partial(originals.picture, size=SURVEY_SIZE))
    misses = Counter[int]()
    with progress.task("Comparing likely copies", len(pairs)) as advance:
        for (first, second), orientation in zip(distinct[pairs].tolist(), orientations.tolist(), strict=True):
            advance()
            if groups.connected(first, second) or min(misses[first], misses[second]) >= _MOST_MISSES:
                continue
            turned = Image.fromarray(_oriented(np.asarray(picture(first)), orientation))
            if same_picture(turned, picture(second), int(native_shapes[[first, second]].min())):
                groups.merge(first, second)
            else:
                misses.update([first, second])
    found = [sorted(group) for group in groups.subsets() if len(group) > 1]
    return [np.array(group) for group in sorted(found, key=lambda group: (-len(group), group[0]))]


def identical(originals: Originals, survey: Survey, group: np.ndarray) -> bool:
    """The images have the same pixels at full size, in every band."""
    if len(np.unique(survey.digests[group])) > 1:
        return False
    images = (originals.pixels(index, FULL_SIZE) for index in group)
    return len({(pixels.shape, hashlib.blake2b(pixels.tobytes()).digest()) for pixels in images}) == 1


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


def _oriented(pixels: np.ndarray, orientation: int, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    mirrored, turns = divmod(orientation, 4)
    return np.rot90(np.flip(pixels, axes[1]) if mirrored else pixels, turns, axes)


def _likely_pairs(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[pair, 2], the closest first, and the orientation [pair] that turns the first of each into the second."""
    whiten = _whitening(sketches)
    upright = whiten(sketches)
    spectra = _unoriented_spectra(sketches)
    candidates = [_neighbouring_pairs(upright), _neighbouring_pairs(_whitening(spectra)(spectra))]
    pairs = np.unique(np.concatenate(candidates), axis=0)

    cosines = np.empty((len(pairs), _ORIENTATIONS), np.float32)
    for orientation in range(_ORIENTATIONS):
        turned = whiten(_oriented(sketches, orientation, axes=(1, 2)))
        for start in range(0, len(pairs), ROWS):
            first, second = pairs[start : start + ROWS].T
            cosines[start : start + ROWS, orientation] = (turned[first] * upright[second]).sum(axis=1)

    closeness = cosines.max(axis=1)
    count = max(_ALWAYS_COMPARED, np.count_nonzero(closeness >= _LEAST_COSINE))
    closest = np.argsort(-closeness, kind="stable")[:count]
    return pairs[closest], cosines[closest].argmax(axis=1)


def _unoriented_spectra(sketches: np.ndarray) -> np.ndarray:
    """[image, side, side], the same for every orientation of a sketch.

    A flip only changes the signs of the cosine transform, and a quarter turn also transposes it.
    """
    from scipy.fft import dctn

    spectra = np.abs(dctn(sketches, axes=(1, 2), norm="ortho"))
    spectra[:, 0, 0] = 0  # the brightness
    transposed = spectra.swapaxes(1, 2)
    return np.triu(np.maximum(spectra, transposed)) + np.tril(np.minimum(spectra, transposed), -1)


def _whitening(examples: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A map to unit vectors that plays down what all these images share, such as a part's outline."""

    def standardised(squares: np.ndarray) -> np.ndarray:
        rows = squares.reshape(len(squares), -1)
        return _unit(rows - rows.mean(axis=1, keepdims=True))

    _, strengths, axes = np.linalg.svd(standardised(evenly_spaced(examples, _SKETCHES_TO_FIT)), full_matrices=False)
    kept = min(_COMPONENTS, 2 + len(examples) // 4)
    projection = axes[:kept].T / (strengths[:kept] + 0.01 * strengths[0] + 1e-6)
    return lambda squares: _unit(standardised(squares) @ projection)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)


def _neighbouring_pairs(points: np.ndarray) -> np.ndarray:
    """[pair, 2] of each point and its neighbours, the lower number first."""
    neighbours = nearest_others(torch.from_numpy(points), _CANDIDATES)[1].numpy()
    own = np.repeat(np.arange(len(points)), neighbours.shape[1])
    return np.sort(np.column_stack([own, neighbours.ravel()]), axis=1)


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
