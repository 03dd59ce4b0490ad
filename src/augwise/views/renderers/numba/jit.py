"""How the kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np

# Numba checks a signed index for being negative, which keeps a loop from being vectorised.
unsigned = np.uint64

# Numba widens arithmetic with a Python float to float64.
ZERO, ONE = np.float32(0), np.float32(1)

# Only the parts of fast math that change no result. If the compiler may reorder sums or fuse them with products, it
# does so one way in a kernel just compiled and another way in one loaded from the cache, and the first run after
# installing cannot be resumed exactly. Where fusing matters, the kernels ask for it with `simd.multiply_add`.
FAST_MATH = ("nnan", "ninf", "nsz")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache watches only a kernel's own file: delete `__pycache__` here after editing a callee."""
    compiled = numba.njit(nogil=True, fastmath=set(FAST_MATH), error_model="numpy")(function)
    # It raises if neither the installation nor the home folder can be written to. Each process then compiles anew.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled
