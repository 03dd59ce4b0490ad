"""How the kernels are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

# Numba checks a signed index for being negative, which keeps a loop from being vectorised.
unsigned = np.uint64

# Numba widens arithmetic with a Python float to float64.
ZERO, ONE = np.float32(0), np.float32(1)

# Not all of fast math. Free to reorder sums, a kernel rounds one way when just compiled and another way when loaded
# from the cache, and the first run after installing could not be resumed exactly.
FAST_MATH = ("nnan", "ninf", "nsz", "contract")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache watches only a kernel's own file: delete `__pycache__` here after editing a callee."""
    return numba.njit(cache=True, nogil=True, fastmath=set(FAST_MATH), error_model="numpy")(function)
