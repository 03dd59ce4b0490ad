"""The one test for copies of an image, also when resized, compressed again, flipped or turned by quarters.

Embeddings cannot tell a copy from a look-alike, so they play no part. Tiny gray sketches propose pairs, and the pixels
of each pair decide. Both come from the files, so that the answer is the same for every model and size.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from augwise._version import __version__
from augwise.data.cache import cache_folder, short_hash
from augwise.data.imageset import ImageSet, Labels, evenly_spaced
from augwise.data.originals import Originals
from augwise.data.parallel import in_threads
from augwise.errors import AugwiseError, listing
from augwise.progress import Progress
from augwise.storage.files import atomic_writer
from augwise.storage.scratch import cache_limit, large_array

PICTURE_SIZE = 128  # the short side at which files are read
_SKETCH = 16  # the side of the gray copy that proposes pairs
_IMAGES_PER_JOB = 32
_ROWS_AT_ONCE = 8192
_SEARCHES_KEPT = 4  # a folder is searched alone, beside another, and with other labels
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


def copy_ids(images: ImageSet, cache: tuple[str, int] | None, progress: Progress) -> np.ndarray:
    """[image]: a number that the copies of an image share. `cache` names the pixel cache that keeps the search.

    Only the labelled splits are searched, since no other is scored or put into a fold. So a million
    images with a few labels cost little. The others are copies where their pixels are identical.
    """
    # One image stands for those with the same pixels, and it is a searched one if there is any.
    searched = (images.splits != "unlabeled") & bool(images.columns)
    order = np.argsort(~searched, kind="stable")
    _, places, identical = np.unique(images.digests[order], return_index=True, return_inverse=True)
    stands_for = np.empty(len(images), np.int64)
    stands_for[order] = order[places][identical]
    rows = np.unique(stands_for[searched])
    firsts = np.arange(len(images))
    if len(rows) > 1:
        firsts[rows] = rows[_cached_search(images, rows, cache, progress)]
    if len(rows) > 1 and (still := _of_a_fixed_scene(images, rows, firsts)).any():
        firsts[still] = np.flatnonzero(still)
        progress.notice(
            "fixed-scene",
            f"Most images of a class are as alike as copies: {_named(images, still)}. They are taken for different "
            "things under a fixed camera. If they show the same thing, the scores are too high: give --group.",
        )
    found = firsts[stands_for]
    if (leaked := images.leaked_by(found)).any():
        what = "kept for scoring are copies of training images, so they are not scored"
        if images.held_out:  # by augwise, and a verb that cross-validates has no use for that split
            what = "are copies of others, and no score counts one whose copy was learnt from"
        progress.notice("copies-not-scored", f"{leaked.sum():,} of the images {what}: {_named(images, leaked)}.")
    return found


def copies_of(images: ImageSet, rows: np.ndarray, others: ImageSet, other_rows: np.ndarray) -> np.ndarray:
    """[row] bool: it is a copy of one of the `other_rows` of another set, which was learnt from."""
    sources = [(images, row) for row in rows.tolist()] + [(others, row) for row in other_rows.tolist()]
    names = [source.target.name(row) if source.target else None for source, row in sources]
    together = replace(
        images,
        ids=[source.ids[row] for source, row in sources],
        splits=np.repeat(["test", "train"], [len(rows), len(other_rows)]),
        columns={"label": Labels.from_names(names)},
        native_shapes=np.concatenate([images.native_shapes[rows], others.native_shapes[other_rows]]),
        digests=np.concatenate([images.digests[rows], others.digests[other_rows]]),
        original=lambda index, side: sources[index][0].original(sources[index][1], side),
        whole=None,
    )
    return together.leaked[: len(rows)]


def _named(images: ImageSet, chosen: np.ndarray) -> str:
    return listing([images.ids[index] for index in np.flatnonzero(chosen)], 3)


def _of_a_fixed_scene(images: ImageSet, rows: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """[image] bool: its copies are most of a class, as parts under a fixed camera may be. No fold holds so many."""
    classes = np.zeros(len(rows), np.int64) if images.target is None else images.target.codes[rows] + 1
    (groups, of_class), sizes = np.unique([firsts[rows], classes], axis=1, return_counts=True)
    return np.isin(firsts, groups[(sizes > 2) & (2 * sizes > np.bincount(classes)[of_class])])


def _cached_search(images: ImageSet, rows: np.ndarray, cache: tuple[str, int] | None, progress: Progress) -> np.ndarray:
    """The last searches are kept beside the decoded images. Other processes wait for it."""
    key = hashlib.sha256(__version__.encode() + images.digests[rows].tobytes()).hexdigest()
    file = None
    kept: dict[str, Any] = {}
    with ExitStack() as stack:
        if cache and cache_limit() > 0:
            with suppress(AugwiseError, OSError, ValueError, EOFError, BadZipFile):
                file = stack.enter_context(cache_folder(*cache)) / "copies.npz"
                with np.load(file) as stored:
                    kept = dict(stored)
        if key in kept:
            return kept[key]
        firsts = find_copies(Originals(images.ids, images.original), rows, images.native_shapes, progress)
        kept = dict([*kept.items(), (key, firsts)][-_SEARCHES_KEPT:])
        if file:
            with suppress(AugwiseError), atomic_writer(file) as writer:
                np.savez(writer, **kept)
    return firsts


def find_copies(
    originals: Originals,
    rows: np.ndarray,
    native_shapes: np.ndarray,
    progress: Progress,
    look_at: Callable[[int, Image.Image], None] | None = None,
) -> np.ndarray:
    """For each of the `rows`, the place among them of its first copy. `look_at` is shown each picture that is read."""
    from scipy.cluster.hierarchy import DisjointSet

    sketches, digests = _sketches(originals, rows, progress, look_at)
    _, distinct, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    same_pixels = distinct[copy_of]
    distinct.sort()
    pairs, orientations = _likely_pairs(sketches, distinct)

    picture = lru_cache(512)(lambda place: originals.picture(rows[place], PICTURE_SIZE))
    groups = DisjointSet(np.unique(pairs).tolist())
    misses = Counter[int]()
    with progress.task("Comparing likely copies", len(pairs)) as advance:
        for (first, second), orientation in zip(pairs.tolist(), orientations.tolist(), strict=True):
            advance()
            if groups.connected(first, second) or min(misses[first], misses[second]) >= _MOST_MISSES:
                continue
            turned = Image.fromarray(_oriented(np.asarray(picture(first)), orientation))
            if same_picture(turned, picture(second), int(native_shapes[rows[[first, second]]].min())):
                groups.merge(first, second)
            else:
                misses.update([first, second])
    firsts = np.arange(len(rows))
    for group in groups.subsets():
        firsts[list(group)] = min(group)
    return firsts[same_pixels]


def _sketches(
    originals: Originals, rows: np.ndarray, progress: Progress, look_at: Callable[[int, Image.Image], None] | None
) -> tuple[np.ndarray, np.ndarray]:
    """[image, side, side], and a hash of each picture."""
    sketches = large_array(len(rows), _SKETCH, _SKETCH)
    digests = np.empty(len(rows), np.uint64)

    def sketch(places: range) -> int:
        for place in places:
            picture = originals.picture(rows[place], PICTURE_SIZE)
            sketches[place] = gray_square(picture, _SKETCH)
            digests[place] = short_hash(picture.tobytes())
            if look_at:
                look_at(rows[place], picture)
        return len(places)

    jobs = [range(len(rows))[first : first + _IMAGES_PER_JOB] for first in range(0, len(rows), _IMAGES_PER_JOB)]
    with progress.task("Looking for copies", len(rows)) as advance:
        for done in in_threads(sketch, jobs):
            advance(done)
    return sketches, digests


def gray_square(picture: Image.Image, size: int) -> np.ndarray:
    return np.asarray(picture.convert("F").resize((size, size), Image.Resampling.BILINEAR))


def _oriented(pixels: np.ndarray, orientation: int, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    mirrored, turns = divmod(orientation, 4)
    return np.rot90(np.flip(pixels, axes[1]) if mirrored else pixels, turns, axes)


def _likely_pairs(sketches: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[pair, 2], the closest first, and the orientation [pair] that turns the first of each into the second."""

    def points(to_points: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([to_points(sketches[part]) for part in _in_parts(among)])

    examples = sketches[evenly_spaced(among, _SKETCHES_TO_FIT)]
    whiten = _whitening(examples)
    whiten_spectra = _whitening(_unoriented_spectra(examples))
    upright = points(whiten)
    by_spectra = _neighbouring_pairs(points(lambda part: whiten_spectra(_unoriented_spectra(part))))
    pairs = np.column_stack(np.divmod(np.union1d(_neighbouring_pairs(upright), by_spectra), len(among)))

    closeness = np.full(len(pairs), -np.inf, np.float32)
    orientations = np.zeros(len(pairs), np.uint8)
    for orientation in range(_ORIENTATIONS):
        turned = points(lambda part: whiten(_oriented(part, orientation, axes=(1, 2))))  # noqa: B023 (called at once)
        cosines = np.concatenate([(turned[part[:, 0]] * upright[part[:, 1]]).sum(axis=1) for part in _in_parts(pairs)])
        orientations[cosines > closeness] = orientation
        closeness = np.maximum(closeness, cosines)

    count = max(_ALWAYS_COMPARED, np.count_nonzero(closeness >= _LEAST_COSINE))
    closest = np.argsort(-closeness, kind="stable")[:count]
    return among[pairs[closest]], orientations[closest]


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)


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

    _, strengths, axes = np.linalg.svd(standardised(examples), full_matrices=False)
    kept = min(_COMPONENTS, 2 + len(examples) // 4)
    projection = axes[:kept].T / (strengths[:kept] + 0.01 * strengths[0] + 1e-6)
    return lambda squares: _unit(standardised(squares) @ projection)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)


def _neighbouring_pairs(points: np.ndarray) -> np.ndarray:
    """Each point with each of its neighbours, as one number: the lower times the count of points, plus the higher."""
    import torch  # slow to import, and not needed once the search is cached

    from augwise.data.neighbours import nearest_others

    neighbours = nearest_others(torch.from_numpy(points), _CANDIDATES)[1].numpy()
    own = np.arange(len(points))[:, None]
    return (np.minimum(own, neighbours) * len(points) + np.maximum(own, neighbours)).ravel()


def same_picture(first: Image.Image, second: Image.Image, native_size: int) -> bool:
    """They differ nowhere by more than compression would explain. `native_size` is the shortest side of their files."""
    from scipy.ndimage import gaussian_filter, uniform_filter

    colours = [np.asarray(picture.resize((4, 4), Image.Resampling.BILINEAR), float) for picture in (first, second)]
    if np.abs(colours[0] - colours[1]).max() > _COLOUR_SHIFT:
        return False
    # Resizing and compression spoil the finest detail, so at most half of the smaller file's resolution is compared.
    size = int(np.clip(native_size // 2, 16, PICTURE_SIZE // 2))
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
