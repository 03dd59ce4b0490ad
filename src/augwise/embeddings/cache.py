"""Embeddings on disk, by model, preprocessing and image content.

A model's folder holds shards, each written whole and never changed, so processes share it without a lock. A shard is
a zip file, whose checksum gives away any damage.
"""

from __future__ import annotations

import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel

from augwise.data.imageset import ImageSet
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.storage.files import FORMAT_VERSIONS, atomic_writer, read_model, write_json
from augwise.storage.scratch import cache_home, cache_limit

_ABOUT, _UNUSED_DAYS = "about.json", 30


class CachedModel(BaseModel):
    model: str
    size: int
    images: int = 0
    bytes: int = 0


class EmbeddingCache:
    """A cache that cannot be read or written costs time, and never a result."""

    def __init__(self, encoder: Encoder, images: ImageSet, progress: Progress) -> None:
        spec = encoder.spec
        key = [FORMAT_VERSIONS["cache"], encoder.fingerprint(), spec.architecture, repr(images.value_range)]
        self._folder = _home() / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
        self._about = CachedModel(model=spec.backbone, size=spec.size)
        # A digest is of the bytes alone, which a blank image shares with itself turned.
        self._digests, self._progress = images.digests + images.shapes[:, 0].astype(images.digests.dtype), progress

    def read(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Indices of images, and their embeddings."""
        for shard in sorted(self._folder.glob("*.npz")):
            try:
                with np.load(shard) as arrays:
                    digests = arrays["digests"]
                    if len(indices := np.flatnonzero(np.isin(self._digests, digests))):
                        order = digests.argsort()
                        yield indices, arrays["embeddings"][order[digests[order].searchsorted(self._digests[indices])]]
            except (OSError, ValueError, KeyError, EOFError, BadZipFile):
                self._progress.notice("Some cached embeddings were damaged, so they are made again.")
                with suppress(OSError):
                    shard.unlink()
        with suppress(OSError):
            (self._folder / _ABOUT).touch()  # it is in use

    def write(self, indices: np.ndarray, embeddings: np.ndarray) -> None:
        with suppress(AugwiseError, OSError):
            cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
            used = sum(shard.stat().st_size for shard in self._folder.glob("*.npz"))
            if embeddings.nbytes > min(cache_limit() - used, shutil.disk_usage(cache_home()).free / 4):
                return
            if not self._folder.exists():
                remove_cached_embeddings(_UNUSED_DAYS)
            write_json(self._folder / _ABOUT, "cache", self._about.model_dump())
            with atomic_writer(self._folder / f"{len(indices)}-{uuid.uuid4().hex}.npz") as file:
                np.savez(file, digests=self._digests[indices], embeddings=embeddings)


def list_cached_embeddings() -> list[CachedModel]:
    models = []
    for about in sorted(_home().glob(f"*/{_ABOUT}")):
        with suppress(AugwiseError, OSError, ValueError):
            model, shards = read_model(about, "cache", CachedModel), list(about.parent.glob("*.npz"))
            model.images = sum(int(shard.name.partition("-")[0]) for shard in shards)
            model.bytes = sum(shard.stat().st_size for shard in shards)
            models.append(model)
    return models


def remove_cached_embeddings(unused_days: float = 0) -> None:
    for about in _home().glob(f"*/{_ABOUT}"):
        with suppress(OSError):
            if not unused_days or time.time() - about.stat().st_mtime > unused_days * 86_400:
                shutil.rmtree(about.parent)


def _home() -> Path:
    return cache_home() / "embeddings"
