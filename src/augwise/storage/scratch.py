"""Where augwise keeps what it can make again, and arrays too large for memory."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

_LARGEST_IN_MEMORY = 128 << 20


def cache_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "augwise")
    return Path(os.environ.get("AUGWISE_CACHE") or default).expanduser()


def large_array(*shape: int) -> np.ndarray:
    """Empty float32. A large one is mapped from a nameless file, so that the system can page it out."""
    if (size := 4 * math.prod(shape)) > _LARGEST_IN_MEMORY:
        with suppress(OSError):  # then memory is all there is
            cache_home().mkdir(mode=0o700, parents=True, exist_ok=True)
            if 2 * size < shutil.disk_usage(cache_home()).free:
                with tempfile.TemporaryFile(dir=cache_home()) as file:
                    return np.asarray(np.memmap(file, np.float32, "w+", shape=shape))
    return np.empty(shape, np.float32)
