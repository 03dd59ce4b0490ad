"""Where decoded pixels are put: in memory, or in a cache on the disk that runs and processes share.

A cache is one folder for each source and resolution. Its two files only grow: the pixels, and records of where each
image lies in them. A record is written after its pixels are on the disk, so a build can be killed at any moment.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel

from augwise.data.catalog import Origin
from augwise.errors import AugwiseError, InputError
from augwise.progress import Progress
from augwise.storage.files import FORMAT_VERSIONS, read_model, write_json
from augwise.storage.scratch import cache_home

DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32))
# A record with no channels is of an image that has not been read. One with a negative offset has no stored pixels.
RECORD = np.dtype(
    [
        *(("key", "<u8"), ("digest", "<u8"), ("offset", "<i8"), ("bytes", "<i8")),
        *(("shape", "<i4", 2), ("native_shape", "<i4", 2), ("channels", "u1"), ("dtype", "u1"), ("more_pages", "?")),
    ]
)
_MEMORY_BYTES = 1 << 30
_SECONDS_BETWEEN_COMMITS, _DAYS_KEPT_UNUSED = 2.0, 30


class Shelf:
    """In memory."""

    def __init__(self) -> None:
        self._pixels = bytearray()

    def known(self, count: int) -> np.ndarray:
        """A record for each image of the catalogue."""
        records = np.zeros(count, RECORD)
        records["offset"] = -1
        return records

    def has_room(self, size: float) -> bool:
        return size <= _MEMORY_BYTES

    def put(self, records: np.ndarray, pixels: bytes | None) -> None:
        """Store the pixels, whose start the records' offsets count from, and correct the offsets in place."""
        records["offset"] = -1 if pixels is None else records["offset"] + len(self._pixels)
        self._pixels += pixels or b""

    def buffer(self) -> np.ndarray:
        return np.frombuffer(self._pixels, np.uint8)


class CacheEntry(BaseModel):
    source: str
    side: int
    bytes: int = 0


class DiskShelf(Shelf):
    """It is made with its folder's lock held."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self.folder, self._origin = folder, origin
        self._pixel_file, self._record_file = folder / "pixels", folder / "records"
        self._waiting: list[bytes] = []
        self._committed, self._full = time.monotonic(), False

    def known(self, count: int) -> np.ndarray:
        records, stored = super().known(count), self._stored_records()
        stamps = (self._origin.stamp(index).encode(errors="surrogatepass") for index in range(count))
        records["key"] = np.fromiter(map(short_hash, stamps), np.uint64, count)
        size = self._pixel_file.stat().st_size
        keys, latest = np.unique(stored["key"][::-1], return_index=True)
        if len(keys):
            places = np.searchsorted(keys, records["key"]).clip(max=len(keys) - 1)
            found = np.flatnonzero(keys[places] == records["key"])
            current = stored[::-1][latest[places[found]]]
            damaged = (stored["offset"] + stored["bytes"] > size)[stored["offset"] >= 0].any()
            if damaged or (self._origin.whole and 2 * current["bytes"].sum() < size):
                self._start_anew()
            else:
                records[found] = current
        return records

    def _stored_records(self) -> np.ndarray:
        self._pixel_file.touch()
        with self._record_file.open("ab") as file:
            file.truncate(file.tell() // RECORD.itemsize * RECORD.itemsize)  # a kill can tear the last one
        return np.fromfile(self._record_file, RECORD)

    def _start_anew(self) -> None:
        """New files, since another process may have the old ones mapped."""
        for file in (self._record_file, self._pixel_file):
            file.unlink()
            file.touch()

    def has_room(self, size: float) -> bool:
        return size <= min(shutil.disk_usage(self.folder).free / 2, _cache_limit() - self._pixel_file.stat().st_size)

    def put(self, records: np.ndarray, pixels: bytes | None) -> None:
        offsets, records["offset"] = records["offset"].copy(), -1
        if pixels is not None and not self._full:
            try:
                with self._pixel_file.open("ab") as file:
                    file.write(bytes(-file.tell() % 4))
                    start = file.tell()
                    file.write(pixels)
                records["offset"] = offsets + start
            except OSError:  # the disk filled up after all
                self._full = True
        self._waiting.append(records.tobytes())
        if time.monotonic() - self._committed > _SECONDS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        if self._waiting and not self._full:
            try:
                with self._pixel_file.open("ab") as pixels, self._record_file.open("ab") as records:
                    os.fsync(pixels.fileno())
                    records.write(b"".join(self._waiting))
            except OSError:
                self._full = True
        self._waiting, self._committed = [], time.monotonic()

    def buffer(self) -> np.ndarray:
        if not self._pixel_file.stat().st_size:
            return np.zeros(0, np.uint8)
        with self._pixel_file.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@contextmanager
def open_shelf(origin: Origin | None, side: int, progress: Progress) -> Iterator[Shelf]:
    """The source's cache, to this process alone; or memory, if there can be none."""
    with ExitStack() as stack:
        shelf = Shelf()
        if origin is not None and _cache_limit() > 0:
            name = f"{short_hash(origin.name.encode()):016x}-{side}-v{FORMAT_VERSIONS['cache']}"
            folder = cache_home() / "images" / name
            try:
                folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with progress.if_slow("Waiting for another process, which is decoding the same images."):
                    stack.enter_context(FileLock(folder.with_suffix(".lock")))
                write_json(folder / "source.json", "cache", {"source": origin.name, "side": side})
                remove_caches(unused_days=_DAYS_KEPT_UNUSED)
            except (OSError, AugwiseError):
                progress.notice(f"Nothing can be cached in {cache_home()}. Set AUGWISE_CACHE to a folder with room.")
            else:
                shelf = disk = DiskShelf(folder, origin)
                stack.callback(disk.commit)
        yield shelf


def list_caches() -> dict[Path, CacheEntry]:
    entries = {}
    for file in sorted(cache_home().glob("images/*/source.json")):
        with suppress(InputError, OSError):  # not augwise's, or just removed
            entry = entries[file.parent] = read_model(file, "cache", CacheEntry)
            entry.bytes = sum(each.stat().st_size for each in file.parent.iterdir())
    return entries


def remove_caches(unused_days: float = 0) -> None:
    """One that is being built stays. A run that has one mapped keeps its pixels until it ends."""
    for folder in list_caches():
        with suppress(Timeout, OSError):
            if not unused_days or time.time() - (folder / "source.json").stat().st_mtime > unused_days * 86400:
                with FileLock(folder.with_suffix(".lock"), timeout=0):
                    shutil.rmtree(folder)


def _cache_limit() -> float:
    text = os.environ.get("AUGWISE_CACHE_GB") or "inf"
    try:
        return float(text) * 1e9
    except ValueError:
        raise InputError(f"AUGWISE_CACHE_GB is '{text}'. Set it to a number, or to 0 for no cache.") from None
