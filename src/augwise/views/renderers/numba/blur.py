"""Gaussian blur of one view, with reflected borders."""

from __future__ import annotations

import math

import numpy as np

from augwise.views.renderers.numba.jit import ONE, kernel, unsigned
from augwise.views.renderers.numba.simd import (
    LANES,
    add,
    load,
    load_some,
    multiply,
    multiply_add,
    smaller,
    splat,
    store,
)

# A tap this much lighter than the centre is dropped.
_NEGLIGIBLE = 1e-5


@kernel
def empty_scratch(size: int, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Half a kernel, and a plane with a margin on either side of each row."""
    return np.empty(radius + 1, np.float32), np.zeros(size * (size + 2 * radius) + LANES, np.float32)


@kernel
def blur(view: np.ndarray, size: int, sigma: np.float32, scratch: tuple[np.ndarray, np.ndarray]) -> None:
    weights, padded = scratch
    radius = _fill_weights(sigma, weights)
    if radius > 0:
        for plane in range(0, len(view), size * size):
            _blur_down(view, plane, size, weights, radius, padded)
            _blur_across(padded, size, weights, radius, view, plane)


@kernel
def _fill_weights(sigma: np.float32, weights: np.ndarray) -> int:
    weights[0] = total = 1.0
    radius = 0
    for k in range(1, len(weights)):
        weight = math.exp(-0.5 * (k / sigma) ** 2)
        if weight < _NEGLIGIBLE:
            break
        weights[k], radius = weight, k
        total += 2 * weight
    for k in range(radius + 1):
        weights[k] /= total
    return radius


@kernel
def _blur_down(view: np.ndarray, plane: int, size: int, weights: np.ndarray, radius: int, padded: np.ndarray) -> None:
    last = size - 1
    for y in range(size):
        row = y * (size + 2 * radius) + radius
        for x in range(0, size, LANES):
            at = plane + x
            # A vector may run over into the next row, but not past the end of the view.
            count = LANES if at + last * size + LANES <= len(view) else size - x
            total = multiply(load_some(view, at + y * size, count), splat(weights[0]))
            for k in range(1, radius + 1):
                above = load_some(view, at + abs(y - k) * size, count)
                below = load_some(view, at + (last - abs(last - y - k)) * size, count)
                total = multiply_add(add(above, below), splat(weights[unsigned(k)]), total)
            store(padded, row + x, total, LANES)
        for k in range(1, radius + 1):
            padded[unsigned(row - k)] = padded[unsigned(row + k)]
            padded[unsigned(row + last + k)] = padded[unsigned(row + last - k)]


@kernel
def _blur_across(padded: np.ndarray, size: int, weights: np.ndarray, radius: int, view: np.ndarray, plane: int) -> None:
    for y in range(size):
        for x in range(0, size, LANES):
            at = y * (size + 2 * radius) + radius + x
            total = multiply(load(padded, at), splat(weights[0]))
            for k in range(1, radius + 1):
                pair = add(load(padded, at - k), load(padded, at + k))
                total = multiply_add(pair, splat(weights[unsigned(k)]), total)
            store(view, plane + y * size + x, smaller(total, splat(ONE)), size - x)
