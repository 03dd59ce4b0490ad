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


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache watches only a kernel's own file: delete `__pycache__` here after editing a callee."""
    return numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")(function)
