"""The ops that mix a view's neighbouring pixels, with reflected borders: blur, texture, tilt and zoom."""

from __future__ import annotations

import math

import numpy as np

from augwise.views.renderers.numba.simd import (
    LANES,
    ONE,
    ZERO,
    add,
    kernel,
    larger,
    load,
    load_some,
    multiply,
    multiply_add,
    smaller,
    splat,
    store,
    unsigned,
)

# A tap this much lighter than the centre is dropped.
_NEGLIGIBLE = 1e-5


@kernel
def empty_blur_scratch(size: int, radius: int) -> tuple[np.ndarray, np.ndarray]:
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


@kernel
def empty_spare_view(channels: int, size: int, step: int) -> np.ndarray:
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


@kernel
def warp(
    view: np.ndarray,
    size: int,
    cos: np.float32,
    sin: np.float32,
    right: np.float32,
    low: np.float32,
    before: np.ndarray,
) -> None:
    """Turn and scale as `cos` and `sin` say, about a point that lies these shares of the side off the middle.

    The interpolation is bilinear. `before` is scratch space, at least as large as the view.
    """
    for i in range(len(view)):
        before[i] = view[i]
    last, middle = np.float32(size - 1), np.float32((size - 1) / 2)
    for y in range(size):
        for x in range(size):
            across, down = np.float32(x) - middle, np.float32(y) - middle
            left, rightwards = _cell(middle + right * last + cos * across - sin * down, size)
            top, downwards = _cell(middle + low * last + sin * across + cos * down, size)
            for plane in range(0, len(view), size * size):
                at = plane + top * size + left
                upper, lower = _between(before, at, rightwards), _between(before, at + size, rightwards)
                view[unsigned(plane + y * size + x)] = min(abs(upper + downwards * (lower - upper)), ONE)


@kernel
def _cell(place: np.float32, size: int) -> tuple[int, np.float32]:
    """The pixel before a place that was reflected into the view, and the way from it to the next."""
    last = np.float32(size - 1)
    place = last - abs(last - abs(place))
    first = min(int(place), size - 2)
    return first, place - np.float32(first)


@kernel
def _between(values: np.ndarray, at: int, share: np.float32) -> np.float32:
    return values[unsigned(at)] + share * (values[unsigned(at + 1)] - values[unsigned(at)])
