"""Decode each image that the cache lacks, in parallel, and hand out the pixels of those that are kept."""

from __future__ import annotations

import mmap
import threading
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from augwise.data.cache import DTYPES, DiskCache, MemoryCache, new_record, open_cache
from augwise.data.catalog import FULL_SIZE, Catalog, Decoded, UnreadableError
from augwise.data.decode.planes import interleaved, stored
from augwise.data.imageset import evenly_spaced
from augwise.data.parallel import IMAGES_PER_JOB, MOST_WORKERS, as_jobs, can_fork, in_processes, in_threads
from augwise.data.parts import stack_of
from augwise.data.pixels import PixelRange, Pixels, deepened, with_channels
from augwise.data.reading import Conversion
from augwise.errors import AugwiseError
from augwise.progress import Progress, amount

_IMAGES_FOR_ESTIMATE = 16
_FEWEST_FOR_PROCESSES = 2000  # fewer small images are decoded before the processes have started
# A part that is handed on early has so many images, or fewer large ones. As much again is decoded meanwhile.
_IMAGES_PER_PART = 2048
_BYTES_PER_PART = 256e6
_BYTES_WORTH_MENTIONING = 20e6
# Reading one byte of a mapped file may bring in this much around it.
_BYTES_MAPPED_AT_ONCE = 2 << 20

# More of a scene than this is fetched a batch at a time, so that memory does not grow with the scene.
_MOST_BYTES_OF_TILES = 32e6


@dataclass(frozen=True)
class Scan:
    catalog: Catalog
    image_size: int
    records: np.ndarray  # one RECORD for each image of the catalogue
    reasons: dict[int, str]  # why the unreadable ones are
    buffer: np.ndarray

    def image(self, index: int) -> np.ndarray:
        record = self.records[index]
        shape = (*record["shape"].tolist(), int(record["channels"]))
        start = int(record["offset"])
        if start >= 0:
            pixels = np.ndarray(shape, DTYPES[record["dtype"]], self.buffer, start)
            return pixels if self.catalog.parts is None else self._taken_out(pixels, start)
        decoded = _decoded(self.catalog, index, self.image_size)
        if isinstance(decoded, str) or decoded.pixels.shape != shape:
            raise AugwiseError(
                f"{self.catalog.ids[index]} in {self.catalog.name} changed while it was in use. "
                "Restore it and go on (a run continues with --resume)."
            )
        return interleaved(decoded.pixels)

    def _taken_out(self, pixels: np.ndarray, start: int) -> np.ndarray:
        """A copy. The pages of a mapped cache count as the process's memory until it gives them back."""
        copy = pixels.copy()
        mapping = getattr(self.buffer.base, "obj", None)
        if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            before = start % _BYTES_MAPPED_AT_ONCE
            mapping.madvise(mmap.MADV_DONTNEED, start - before, before + pixels.nbytes + _BYTES_MAPPED_AT_ONCE)
        return copy


class _Job(NamedTuple):
    indices: np.ndarray
    after: threading.Event | None
    done: threading.Event


class _Read(NamedTuple):
    indices: np.ndarray  # of the readable images of a job
    records: np.ndarray
    pixels: bytes
    reasons: dict[int, str]


def scan(catalog: Catalog, image_size: int, progress: Progress, early: Callable[[Scan], None] | None = None) -> Scan:
    """While a large folder is decoded into the disk's cache, `early` is given one part of it after another."""
    with open_cache(catalog, image_size, progress) as cache, warnings.catch_warnings(action="ignore"):
        records = cache.known(len(catalog.ids))
        missing = np.flatnonzero(records["offset"] < 0)
        # A few images tell how much room all will take.
        chosen = np.unique(evenly_spaced(_leaders(catalog, missing), _IMAGES_FOR_ESTIMATE)).tolist()
        decode = partial(_decoded, catalog, image_size=image_size)
        sample = dict(zip(chosen, in_threads(decode, chosen), strict=True))
        sizes = [image.pixels.nbytes for image in sample.values() if isinstance(image, Decoded)]
        size_of_one = float(np.mean(sizes or [0]))
        size = len(missing) * size_of_one
        if size and not cache.has_room(size) and MemoryCache().has_room(size + records["bytes"].sum()):
            cache = MemoryCache()
            missing = np.arange(len(records))
        keep = not size or cache.has_room(size)
        if not keep:
            remedy = " To cache them, set AUGWISE_CACHE to a folder with twice that free." if catalog.origin else ""
            missing = np.flatnonzero(records["channels"] == 0)
            progress.notice(
                "too-large-to-cache",
                f"The decoded images would take {amount(size)}, so they are decoded again for each batch, which is "
                f"slower.{remedy}",
            )
        elif isinstance(cache, DiskCache) and size > _BYTES_WORTH_MENTIONING:
            progress.say(f"Caching about {amount(size)} of decoded images in {cache.folder}. See: augwise cache")

        early = early if keep and isinstance(cache, DiskCache) else None
        per_part = min(_IMAGES_PER_PART, int(_BYTES_PER_PART / max(1, size_of_one)))
        jobs = _jobs(catalog, missing)
        read_job = partial(_read, records=records, decoded=lambda index: sample.pop(index, None) or decode(index))
        in_parallel = in_processes if _is_worth_forking(catalog, missing) else in_threads
        results = in_parallel(read_job, jobs, ahead=per_part // IMAGES_PER_JOB if early else 0)
        reasons: dict[int, str] = {}
        part: list[int] = []
        with progress.task("Reading", len(missing)) as advance, closing(results):
            for job, read in zip(jobs, results, strict=True):
                cache.put(read.records, read.pixels if keep else None)
                records[read.indices] = read.records
                reasons |= read.reasons
                advance(len(job.indices))
                if early:
                    part += read.indices.tolist()
                    if len(part) >= max(1, per_part):
                        early(Scan(catalog.subset(part), image_size, records[part], {}, cache.buffer()))
                        part = []
        return Scan(catalog, image_size, records, reasons, cache.buffer())


def _leaders(catalog: Catalog, indices: np.ndarray) -> np.ndarray:
    """[index]: itself, or for a page the first of these in its stack, since a video is quickest from its start."""
    if catalog.parts is None:
        return indices
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(stack_of(catalog.parts[n]) or n, n) for n in indices.tolist()], np.int64)


def _jobs(catalog: Catalog, indices: np.ndarray) -> list[_Job]:
    """The pages of a stack are read in their order, so each job of them follows the one before."""
    size = min(IMAGES_PER_JOB, 1 + len(indices) // MOST_WORKERS)  # a few large files too are shared
    jobs = []
    for stack, run in groupby(indices.tolist(), lambda index: catalog.parts and stack_of(catalog.parts[index])):
        before = None
        for own in as_jobs(np.array(list(run)), IMAGES_PER_JOB if stack else size):
            jobs.append(_Job(own, before, threading.Event()))
            before = jobs[-1].done if stack else None
    return jobs


def _read(job: _Job, records: np.ndarray, decoded: Callable[[int], Decoded | str]) -> _Read:
    read = []
    rows = []
    reasons = {}
    pixels = bytearray()
    try:
        if job.after:
            job.after.wait()
        for index, key in zip(job.indices.tolist(), records["key"][job.indices].tolist(), strict=True):
            if isinstance(image := decoded(index), str):
                reasons[index] = image
                continue
            content = interleaved(image.pixels).tobytes()
            read.append(index)
            rows.append(new_record(key, image, content, offset=len(pixels)))
            pixels += content + bytes(-len(content) % 4)  # so that an image of any type is aligned
    finally:
        job.done.set()
    return _Read(np.array(read, np.int64), np.array(rows, records.dtype), bytes(pixels), reasons)


def _is_worth_forking(catalog: Catalog, indices: np.ndarray) -> bool:
    """A small file is mostly Python's work, which threads cannot share. Copies could not share an open archive."""
    file = catalog.origin.file if catalog.origin else None
    if file is None or catalog.parts is not None or len(indices) < _FEWEST_FOR_PROCESSES or not can_fork():
        return False
    return all(isinstance(file(index), Path) for index in indices.tolist())


def decoded_for_model(catalog: Catalog, index: int, image_size: int) -> Decoded:
    """Shrinking would spread the region to ignore beyond its edge, so it is blanked at the file's own size."""
    if catalog.ignore is None:
        return catalog.decode(index, image_size)
    whole = catalog.decode(index, FULL_SIZE)
    return stored(catalog.ignore.blank(whole.pixels), image_size, whole.native_shape, whole.notes, whole.fill)


def _decoded(catalog: Catalog, index: int, image_size: int) -> Decoded | str:
    try:
        return decoded_for_model(catalog, int(index), image_size)
    except UnreadableError as error:
        return str(error)


@dataclass(frozen=True)
class LazyPixels:
    """For images that must be decoded or converted, and are too many to hold."""

    image: Callable[[int], np.ndarray]
    shapes: np.ndarray
    channels: int
    range: PixelRange

    def select(self, indices: np.ndarray) -> Pixels:
        jobs = as_jobs(indices, IMAGES_PER_JOB // 2)  # so that a small batch too is shared out
        fetch = in_threads if len(jobs) > 1 else map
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
