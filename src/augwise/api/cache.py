from __future__ import annotations

from augwise.data.cache.pixel_cache import CacheEntry, list_caches, remove_caches
from augwise.result import Result
from augwise.storage.scratch import cache_home


class CacheResult(Result):
    folder: str
    bytes: int
    freed: int
    entries: list[CacheEntry]


def cache(*, clear: bool = False) -> CacheResult:
    """List the cached decodings of images, or delete them. Downloaded data sets stay."""
    before = sum(entry.bytes for entry in list_caches().values())
    if clear:
        remove_caches()
    entries = list(list_caches().values())
    size = sum(entry.bytes for entry in entries)
    return CacheResult(folder=str(cache_home()), bytes=size, freed=max(0, before - size), entries=entries, notices=[])
