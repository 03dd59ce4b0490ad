"""Where augwise keeps what it can make again, and arrays too large for memory."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from augwise.errors import InputError

_LARGEST_IN_MEMORY = 128 << 20


def cache_home() -> Path:
    return Path(os.environ.get("AUGWISE_CACHE") or user_cache_dir("augwise", appauthor=False)).expanduser()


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
            cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
            if 2 * size < shutil.disk_usage(cache_home()).free:
                with tempfile.TemporaryFile(dir=cache_home()) as file:
                    return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))
    return np.empty(shape, np.float32)
