"""Where decoded pixels are put: in memory, or in a cache on the disk that runs and processes share.

A cache is one folder for each source and resolution. Its two files only grow: the pixels, and records of where each
image lies in them. A record is written after its pixels are on the disk, so a build can be killed at any moment.
A third file, the seal, says how augwise left the two. If anything has touched them since, every checksum is compared.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import platform
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from augwise.data.catalog import Catalog, Decoded, Origin
from augwise.errors import AugwiseError, InputError
from augwise.progress import Progress
from augwise.storage.files import FORMAT_VERSIONS, read_model, write_json
from augwise.storage.scratch import cache_home, cache_limit, private_folder

DTYPES = (np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32))
# A record with no channels is of an image that has not been read. One with a negative offset has no stored pixels.
RECORD = np.dtype(
    [
        ("checksum", "<u4"),  # of the rest of the record, and of the pixels
        ("key", "<u8"),  # a hash of the file's stamp
        ("digest", "<u8"),  # a hash of the pixels
        ("offset", "<i8"),
        ("bytes", "<i8"),
        ("shape", "<i4", 2),
        ("native_shape", "<i4", 2),
        ("channels", "u1"),
        ("dtype", "u1"),  # an index into DTYPES
        ("notes", "<u2"),
        ("peak", "<f4"),
        ("fill", "<f4"),
    ]
)
# Raised when RECORD changes, or a file decodes to other pixels than before. Older caches then go unused, and expire.
_REVISION = 4
_MEMORY_BYTES = 1 << 30
# A kill loses no more work than this.
_SECONDS_BETWEEN_COMMITS = 2.0
DAYS_KEPT_UNUSED = 30
# Compared even under a whole seal, since a failing disk does not break it.
_SPOT_CHECK_IMAGES = 500
_SPOT_CHECK_BYTES = 32e6
# As `ReadChoices.suffix` writes them after a source's path.
_CHOICES = re.compile(r"( \(\w+=[^()]*\))+$")


def new_record(key: int, image: Decoded, content: bytes, offset: int) -> tuple[object, ...]:
    """A row of RECORD, whose checksum is still to come. `content` is the image's pixels."""
    height, width, channels = image.pixels.shape
    place = (offset, len(content))
    kind = (channels, DTYPES.index(image.pixels.dtype), image.notes, image.peak, image.fill)
    return (0, key, short_hash(content), *place, (height, width), image.native_shape, *kind)


class MemoryCache:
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
    side: int  # 0 for an unpacked archive
    bytes: int = 0
    # Where the source was seen. Machines may share a cache, and not their data.
    machine: str | None = Field(None, exclude=True)

    def has_lost_its_source(self) -> bool:
        if self.machine not in (None, platform.node()) or not Path(self.source).is_absolute():
            return False
        return not any(Path(path).exists() for path in (self.source, _CHOICES.sub("", self.source)))


class DiskCache(MemoryCache):
    """It is made with its folder's lock held."""

    def __init__(self, folder: Path, origin: Origin, progress: Progress) -> None:
        self.folder = folder
        self._origin = origin
        self._pixel_file = folder / "pixels"
        self._record_file = folder / "records"
        self._seal_file = folder / "seal"
        self._waiting: list[bytes] = []
        self._committed = time.monotonic()
        self._full = False
        self._stored = self._stored_records()
        if self._is_damaged():
            progress.notice("cache-damaged", f"The cache of decoded images in {folder} was damaged, and is made again.")
            self._drop_pixels()
            self._drop_records()

    def known(self, count: int) -> np.ndarray:
        records = super().known(count)
        stored = self._stored
        stamps = (self._origin.stamp(index).encode(errors="surrogatepass") for index in range(count))
        records["key"] = np.fromiter(map(short_hash, stamps), np.uint64, count)
        keys, latest = np.unique(stored["key"][::-1], return_index=True)
        if len(keys):
            places = np.searchsorted(keys, records["key"]).clip(max=len(keys) - 1)
            found = np.flatnonzero(keys[places] == records["key"])
            current = stored[::-1][latest[places[found]]]
            mostly_gone = self._origin.whole and 2 * current["bytes"].sum() < self._pixel_file.stat().st_size
            if mostly_gone and self._drop_pixels():
                self._drop_records()
            else:
                records[found] = current
        return records

    def _stored_records(self) -> np.ndarray:
        with self._pixel_file.open("ab"), self._record_file.open("ab") as file:
            if torn := file.tell() % RECORD.itemsize:  # by a kill
                file.truncate(file.tell() - torn)
        return np.fromfile(self._record_file, RECORD)

    def _is_damaged(self) -> bool:
        records = self._stored
        if len(records) and self._seal_file.exists() and self._seal_file.read_bytes() == self._seal():
            count = min(len(records), _SPOT_CHECK_IMAGES)
            records = records[np.random.default_rng().choice(len(records), count, replace=False)]
            records = records[records["bytes"].cumsum() - records["bytes"] < _SPOT_CHECK_BYTES]
        with self._pixel_file.open("rb") as file:
            end = self._pixel_file.stat().st_size
            for row, start, length, expected in zip(
                _checked_bytes(records),
                *(records[key].tolist() for key in ("offset", "bytes", "checksum")),
                strict=True,
            ):
                if start >= 0 and not start <= start + length <= end:
                    return True
                file.seek(max(start, 0))
                if zlib.crc32(file.read(length * (start >= 0)), zlib.crc32(row)) != expected:
                    return True
        return False

    def _seal(self) -> bytes:
        status = self._pixel_file.stat()
        records = zlib.crc32(self._record_file.read_bytes())
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {records}".encode()

    def _drop_pixels(self) -> bool:
        """A new file, since another process may have the old one mapped. Windows then refuses, and it grows on."""
        try:
            self._pixel_file.unlink()
        except PermissionError:
            return False
        self._pixel_file.touch()
        return True

    def _drop_records(self) -> None:
        self._record_file.write_bytes(b"")
        self._stored = self._stored[:0]

    def has_room(self, size: float) -> bool:
        return size <= min(shutil.disk_usage(self.folder).free / 2, cache_limit() - self._pixel_file.stat().st_size)

    def put(self, records: np.ndarray, pixels: bytes | None) -> None:
        offsets = records["offset"].copy()
        records["offset"] = -1
        written = memoryview(b"")
        if pixels is not None and not self._full:
            try:
                with self._pixel_file.open("ab") as file:
                    file.write(bytes(-file.tell() % 4))
                    start = file.tell()
                    file.write(pixels)
                records["offset"] = offsets + start
                written = memoryview(pixels)
            except OSError:  # the disk filled up after all
                self._full = True
        rows = zip(_checked_bytes(records), offsets.tolist(), records["bytes"].tolist(), strict=True)
        records["checksum"] = [
            zlib.crc32(written[start : start + length], zlib.crc32(row)) for row, start, length in rows
        ]
        self._waiting.append(records.tobytes())
        if time.monotonic() - self._committed > _SECONDS_BETWEEN_COMMITS:
            self._commit()

    def _commit(self) -> None:
        if self._waiting and not self._full:
            try:
                with self._pixel_file.open("ab") as pixels, self._record_file.open("ab") as records:
                    os.fsync(pixels.fileno())
                    records.write(b"".join(self._waiting))
            except OSError:
                self._full = True
        self._waiting = []
        self._committed = time.monotonic()

    def close(self) -> None:
        self._commit()
        with suppress(OSError):
            self._seal_file.write_bytes(self._seal())

    def buffer(self) -> np.ndarray:
        if not self._pixel_file.stat().st_size:
            return np.zeros(0, np.uint8)
        with self._pixel_file.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _checked_bytes(records: np.ndarray) -> np.ndarray:
    """[record, byte]: all of it but its checksum."""
    return records.view(np.uint8).reshape(-1, RECORD.itemsize)[:, RECORD["checksum"].itemsize :]


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@contextmanager
def open_cache(catalog: Catalog, size: int, progress: Progress) -> Iterator[MemoryCache]:
    """The source's cache, to this process alone; or memory, if there can be none."""
    with ExitStack() as stack:
        cache = MemoryCache()
        origin = catalog.origin
        if origin is not None and (name := catalog.cache_name) and cache_limit() > 0:
            try:
                with progress.if_slow("Waiting for another process, which is decoding the same images."):
                    folder = stack.enter_context(cache_folder(name, size))
            except (OSError, AugwiseError):
                text = f"Nothing can be cached in {cache_home()}. Set AUGWISE_CACHE to a folder with room."
                progress.notice("no-cache", text)
            else:
                cache = disk = DiskCache(folder, origin, progress)
                stack.callback(disk.close)
        yield cache


@contextmanager
def cache_folder(source: str, size: int) -> Iterator[Path]:
    """A folder that `list_caches` knows, with its lock held."""
    key = short_hash(f"{_REVISION} {source}".encode(errors="surrogatepass"))
    folder = private_folder("images") / f"{key:016x}-{size}-v{FORMAT_VERSIONS['cache']}"
    with FileLock(folder.with_suffix(".lock")):
        write_json(folder / "source.json", "cache", {"source": source, "side": size, "machine": platform.node()})
        remove_stale_caches()
        yield folder


def list_caches() -> dict[Path, CacheEntry]:
    entries = {}
    for file in sorted(cache_home().glob("images/*/source.json")):
        with suppress(InputError, OSError):  # not augwise's, or just removed
            entry = entries[file.parent] = read_model(file, "cache", CacheEntry)
            entry.bytes = sum(each.stat().st_size for each in file.parent.iterdir())
    return entries


def remove_caches() -> None:
    for folder in list_caches():
        _remove(folder)


def remove_stale_caches() -> None:
    """Those that have long been unused, and those whose source is gone, since they hold copies of its images."""
    for folder, entry in list_caches().items():
        with suppress(OSError):
            unused = timedelta(seconds=time.time() - (folder / "source.json").stat().st_mtime)
            if unused.days >= DAYS_KEPT_UNUSED or entry.has_lost_its_source():
                _remove(folder)


def _remove(folder: Path) -> None:
    """One that is being built stays. A run that has one mapped keeps its pixels until it ends."""
    with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
        (folder / "pixels").unlink(missing_ok=True)  # first: if Windows refuses, the cache stays whole and listed
        shutil.rmtree(folder)
