"""Decode each image of a catalogue that its cache lacks, in parallel, to learn what it is and to keep its pixels."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from augwise.data.cache.pixel_cache import DTYPES, DiskCache, MemoryCache, open_cache, short_hash
from augwise.data.catalog import Catalog, Decoded, UnreadableError
from augwise.data.imageset import evenly_spaced
from augwise.errors import AugwiseError
from augwise.progress import Progress, amount

_IMAGES_PER_JOB, _IMAGES_FOR_ESTIMATE, _MOST_THREADS = 32, 16, 16
_WORTH_MENTIONING = 20e6


@dataclass(frozen=True)
class Scan:
    catalog: Catalog
    image_size: int
    records: np.ndarray  # one RECORD for each image of the catalogue
    reasons: dict[int, str]  # why the unreadable ones are
    buffer: np.ndarray

    def image(self, index: int) -> np.ndarray:
        record = self.records[index]
        shape, start = (*record["shape"].tolist(), int(record["channels"])), int(record["offset"])
        if start >= 0:
            return np.ndarray(shape, DTYPES[record["dtype"]], self.buffer, start)
        decoded = _decoded(self.catalog, index, self.image_size)
        if isinstance(decoded, str) or decoded.pixels.shape != shape:
            raise AugwiseError(
                f"{self.catalog.ids[index]} in {self.catalog.name} changed while it was in use. "
                "Restore it and go on (a run continues with --resume)."
            )
        return decoded.pixels


def scan(catalog: Catalog, image_size: int, progress: Progress) -> Scan:
    origin = catalog.origin and replace(catalog.origin, name=catalog.origin.name + catalog.choices.suffix())
    with open_cache(origin, image_size, progress) as cache, warnings.catch_warnings(action="ignore"):
        records = cache.known(len(catalog.ids))
        missing = np.flatnonzero(records["offset"] < 0)
        sample = [_decoded(catalog, index, image_size) for index in evenly_spaced(missing, _IMAGES_FOR_ESTIMATE)]
        size = len(missing) * float(np.mean([d.pixels.nbytes for d in sample if isinstance(d, Decoded)] or [0]))
        if size and not cache.has_room(size) and MemoryCache().has_room(size + records["bytes"].sum()):
            cache, missing = MemoryCache(), np.arange(len(records))
        if not (keep := not size or cache.has_room(size)):
            missing = np.flatnonzero(records["channels"] == 0)
            progress.notice(
                f"The decoded images would take {amount(size)}, so they are decoded again for each batch, which is "
                "slower." + " To cache them, set AUGWISE_CACHE to a folder with twice that free." * bool(catalog.origin)
            )
        elif isinstance(cache, DiskCache) and size > _WORTH_MENTIONING:
            progress.say(f"Caching about {amount(size)} of decoded images in {cache.folder}. See: augwise cache")
        reasons = _fill(cache, records, missing, keep, catalog, image_size, progress)
        return Scan(catalog, image_size, records, reasons, cache.buffer())


def _fill(
    cache: MemoryCache,
    records: np.ndarray,
    missing: np.ndarray,
    keep: bool,
    catalog: Catalog,
    image_size: int,
    progress: Progress,
) -> dict[int, str]:
    reasons: dict[int, str] = {}

    def decode(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, bytes]:
        read, rows, pixels = [], [], bytearray()
        for index, key in zip(indices.tolist(), records["key"][indices].tolist(), strict=True):
            if isinstance(image := _decoded(catalog, index, image_size), str):
                reasons[index] = image
                continue
            content, (*shape, channels) = image.pixels.tobytes(), image.pixels.shape
            place, kind = (len(pixels), len(content)), (channels, DTYPES.index(image.pixels.dtype), image.notes)
            read.append(index)
            rows.append((0, key, short_hash(content), *place, shape, image.native_shape, *kind))
            pixels += content + bytes(-len(content) % 4)  # so that an image of any type is aligned
        return np.array(read, np.int64), np.array(rows, records.dtype), bytes(pixels)

    jobs = [missing[first : first + _IMAGES_PER_JOB] for first in range(0, len(missing), _IMAGES_PER_JOB)]
    with progress.task("Reading", len(missing)) as advance, closing(in_parallel(decode, jobs)) as results:
        for job, (read, rows, pixels) in zip(jobs, results, strict=True):
            cache.put(rows, pixels if keep else None)
            records[read] = rows
            advance(len(job))
    return reasons


def _decoded(catalog: Catalog, index: int, image_size: int) -> Decoded | str:
    try:
        return catalog.decode(int(index), image_size)
    except UnreadableError as error:
        return str(error)


def in_parallel(work: Callable[[Any], Any], jobs: Sequence[Any]) -> Generator[Any, None, None]:
    """In order, and only a few jobs ahead, so that memory stays bounded and Ctrl-C is quick."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    running: deque[Future] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
