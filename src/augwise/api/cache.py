from __future__ import annotations

from augwise.data.cache import CacheEntry, list_caches, remove_caches, remove_stale_caches
from augwise.docstrings import documented
from augwise.drift.examples import forget_examples
from augwise.embeddings.cache import CachedModel, list_cached_embeddings, remove_cached_embeddings
from augwise.models.deferred import remove_notes
from augwise.result import Result
from augwise.storage.scratch import cache_home


class CacheResult(Result):
    folder: str
    bytes: int
    freed: int
    entries: list[CacheEntry]  # of decoded images
    embeddings: list[CachedModel]


@documented
def cache(*, clear: bool = False) -> CacheResult:
    """List the cached images and embeddings, or delete them. Downloaded data sets and models stay.

    Parameters
    ----------
    clear : bool
        Delete them. They are made again when they are needed.

    Returns
    -------
    CacheResult
        The `folder`, its `bytes`, the `entries` of decoded images, and the `embeddings` by model.

    Examples
    --------
    >>> augwise.cache().bytes > 0
    True
    """
    if not clear:
        remove_stale_caches()
    entries = list(list_caches().values())
    embeddings = list_cached_embeddings()
    size = sum(entry.bytes for entry in entries) + sum(model.bytes for model in embeddings)
    if clear:
        remove_caches()
        remove_cached_embeddings()
        remove_notes()
        forget_examples()
        left = cache()
        return left.model_copy(update={"freed": max(0, size - left.bytes)})
    return CacheResult(
        folder=str(cache_home()), bytes=size, freed=0, entries=entries, embeddings=embeddings, notices=[]
    )
