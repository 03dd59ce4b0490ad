"""Where augwise keeps what it can make again, and arrays too large for memory."""

from __future__ import annotations

import math
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from augwise.errors import InputError

_LARGEST_IN_MEMORY = 128 << 20
_FOLDERS = ("images", "models", "embeddings", "fitted", "tokens", "downloads")


def cache_home() -> Path:
    return Path(os.environ.get("AUGWISE_CACHE") or user_cache_dir("augwise", appauthor=False)).expanduser()


def private_folder(name: str = "") -> Path:
    """The cache, or that folder in it, which then exists and is closed to other users. It may raise OSError."""
    home = cache_home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / name).mkdir(mode=0o700, exist_ok=True)
    # AUGWISE_CACHE may name a folder that has other uses, such as /tmp, which must stay open.
    is_shared = home.stat().st_mode & stat.S_ISVTX or any(entry.name not in _FOLDERS for entry in home.iterdir())
    for folder in (home / each for each in (_FOLDERS if is_shared else ("", *_FOLDERS))):
        with suppress(OSError):  # it is not there yet, or is another user's
            folder.chmod(0o700)
    return home / name


def cache_limit() -> float:
    """In bytes, for each data set's images and for each model's embeddings."""
    text = os.environ.get("AUGWISE_CACHE_GB") or "inf"
    try:
        return float(text) * 1e9
    except ValueError:
        raise InputError(f"AUGWISE_CACHE_GB is '{text}'. Set it to a number, or to 0 for no cache.") from None


def large_array(*shape: int) -> np.ndarray:
    """Empty float32. A large one is mapped from a nameless file, so that the system can page it out."""
    if (size := 4 * math.prod(shape)) > _LARGEST_IN_MEMORY:
        with suppress(OSError):  # then memory is all there is
            if 2 * size < shutil.disk_usage(private_folder()).free:
                with tempfile.TemporaryFile(dir=cache_home()) as file:
                    return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))
    return np.empty(shape, np.float32)
