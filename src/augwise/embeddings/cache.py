"""Embeddings on disk, by model, preprocessing and image content.

A model's folder holds shards, each written whole and never changed, so processes share it without a lock. A shard is
a zip file, whose checksum gives away any damage.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from pydantic import BaseModel

from augwise._version import __version__
from augwise.data.cache import DAYS_KEPT_UNUSED
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.storage.files import FORMAT_VERSIONS, atomic_writer, read_model, write_json
from augwise.storage.scratch import cache_home, cache_limit, private_folder

_HOME = "embeddings"
_ABOUT = "about.json"


class CachedModel(BaseModel):
    model: str
    size: int
    images: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class EmbeddingCache:
    """Rows by the `keys` of an ImageSet. A cache that cannot be read or written costs time, and never a result."""

    identity: str  # all that decides an embedding, but for the image
    about: CachedModel
    progress: Progress

    @classmethod
    def of(cls, encoder: Encoder, runtime: str, progress: Progress) -> EmbeddingCache:
        """Runtimes round differently, so their embeddings are kept apart. A classifier takes those of any."""
        spec = encoder.spec
        identity = [FORMAT_VERSIONS["cache"], encoder.fingerprint(), spec.architecture, runtime]
        return cls(json.dumps(identity, sort_keys=True), CachedModel(model=spec.backbone, size=spec.size), progress)

    def of_changed_images(self, change: str) -> EmbeddingCache:
        """Another version of augwise may mean another change by the same name."""
        about = self.about.model_copy(update={"model": f"{self.about.model} (changed images)"})
        return replace(self, identity=f"{self.identity} {__version__} {change}", about=about)

    @property
    def _folder(self) -> Path:
        return _home() / hashlib.sha256(self.identity.encode()).hexdigest()[:16]

    def read(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Positions in `keys`, and their embeddings. A position may come more than once."""
        order = keys.argsort()
        ascending = keys[order]
        for shard in sorted(self._folder.glob("*.npz")):
            try:
                with np.load(shard) as arrays:
                    places, rows = _matches(ascending, arrays["digests"])
                    if len(rows):
                        yield order[places], arrays["embeddings"][rows]
            except (OSError, ValueError, KeyError, EOFError, BadZipFile):
                self.progress.notice("damaged-cache", "Some cached embeddings were damaged, so they are made again.")
                with suppress(OSError):
                    shard.unlink()
        with suppress(OSError):
            os.utime(self._folder / _ABOUT)  # it is in use
            private_folder(_HOME)  # an earlier release left it open

    def write(self, keys: np.ndarray, embeddings: np.ndarray) -> None:
        with suppress(AugwiseError, OSError):
            private_folder(_HOME)
            room = cache_limit()
            if math.isfinite(room):  # a million images have thousands of shards
                room -= sum(shard.stat().st_size for shard in self._folder.glob("*.npz"))
            if embeddings.nbytes > min(room, shutil.disk_usage(cache_home()).free / 4):
                return
            if not (self._folder / _ABOUT).exists():
                remove_cached_embeddings(DAYS_KEPT_UNUSED)
                write_json(self._folder / _ABOUT, "cache", self.about.model_dump())
            with atomic_writer(self._folder / f"{len(keys)}-{uuid.uuid4().hex}.npz") as file:
                np.savez(file, digests=keys, embeddings=embeddings)


def _matches(ascending: np.ndarray, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of equal keys, as places in `ascending` and in `stored`. Copies of an image share a key."""
    stored, rows = np.unique(stored, return_index=True)
    starts = ascending.searchsorted(stored, side="left")
    counts = ascending.searchsorted(stored, side="right") - starts
    within_run = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(starts, counts) + within_run, np.repeat(rows, counts)


def list_cached_embeddings() -> list[CachedModel]:
    models = []
    for about in sorted(_home().glob(f"*/{_ABOUT}")):
        with suppress(AugwiseError, OSError, ValueError):
            model = read_model(about, "cache", CachedModel)
            shards = list(about.parent.glob("*.npz"))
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
    return cache_home() / _HOME
