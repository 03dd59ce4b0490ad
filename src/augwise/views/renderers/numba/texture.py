"""A 3x3 convolution across the channels of one view, with reflected borders."""

from __future__ import annotations

import numpy as np

from augwise.views.renderers.numba.jit import ONE, ZERO, kernel, unsigned
from augwise.views.renderers.numba.simd import LANES, larger, load, multiply_add, smaller, splat, store


@kernel
def empty_scratch(channels: int, size: int, step: int) -> np.ndarray:
    return np.zeros(channels * (size + 2 * step) ** 2 + LANES, np.float32)


@kernel
def convolve(view: np.ndarray, size: int, step: int, taps: np.ndarray, padded: np.ndarray) -> None:
    """`taps` is [output, input, 3, 3], with `step` pixels between them."""
    channels, side = len(taps), size + 2 * step
    _pad(view, channels, size, step, padded)
    for output in range(channels):
        for y in range(size):
            for x in range(0, size, LANES):
                total = splat(ZERO)
                for source in range(channels):
                    for down in range(3):
                        at = (source * side + y + down * step) * side + x
                        for across in range(3):
                            weight = splat(taps[output, source, down, across])
                            total = multiply_add(load(padded, at + across * step), weight, total)
                total = smaller(larger(total, splat(ZERO)), splat(ONE))
                store(view, (output * size + y) * size + x, total, size - x)


@kernel
def _pad(view: np.ndarray, channels: int, size: int, step: int, padded: np.ndarray) -> None:
    last, side = size - 1, size + 2 * step
    for channel in range(channels):
        for y in range(side):
            source = (channel * size + last - abs(last - abs(y - step))) * size
            row = (channel * side + y) * side + step
            for x in range(size):
                padded[unsigned(row + x)] = view[unsigned(source + x)]
            for k in range(1, step + 1):
                padded[row - k], padded[row + last + k] = padded[row + k], padded[row + last - k]
