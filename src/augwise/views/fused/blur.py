"""Gaussian blur of one view, with reflected borders."""

from __future__ import annotations

import math

import numpy as np

from augwise.views.fused.jit import kernel, unsigned

# A tap this much lighter than the centre is dropped.
_NEGLIGIBLE = 1e-5


@kernel
def blur(
    view: np.ndarray, size: int, sigma: np.float32, weights: np.ndarray, tall: np.ndarray, wide: np.ndarray
) -> None:
    """`weights`, `tall` and `wide` are scratch space: half a kernel, and two padded planes."""
    radius = _fill_weights(sigma, weights)
    if radius == 0:
        return
    margin, pixels, pitch = radius * size, size * size, size + 2 * radius
    for plane in range(0, len(view), pixels):
        _copy(view, plane, tall, margin, pixels)
        for k in range(1, radius + 1):
            _copy(view, plane + k * size, tall, margin - k * size, size)
            _copy(view, plane + (size - 1 - k) * size, tall, margin + (size - 1 + k) * size, size)
        for y in range(size):
            first = y * pitch + radius
            _convolve(tall, margin + y * size, size, wide, first, size, weights, radius)
            for k in range(1, radius + 1):
                wide[first - k] = wide[first + k]
                wide[first + size - 1 + k] = wide[first + size - 1 - k]
        for y in range(size):
            _convolve(wide, y * pitch + radius, 1, view, plane + y * size, size, weights, radius)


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
def _copy(source: np.ndarray, start: int, target: np.ndarray, target_start: int, count: int) -> None:
    at, to = unsigned(start), unsigned(target_start)
    for i in range(unsigned(count)):
        target[to + i] = source[at + i]


@kernel
def _convolve(
    source: np.ndarray,
    start: int,
    stride: int,
    target: np.ndarray,
    target_start: int,
    count: int,
    weights: np.ndarray,
    radius: int,
) -> None:
    at, to = unsigned(start), unsigned(target_start)
    before, after = unsigned(start - stride), unsigned(start + stride)
    centre, weight = weights[0], weights[1]
    for i in range(unsigned(count)):
        target[to + i] = centre * source[at + i] + weight * (source[before + i] + source[after + i])
    for k in range(2, radius + 1):
        before, after, weight = unsigned(start - k * stride), unsigned(start + k * stride), weights[k]
        for i in range(unsigned(count)):
            target[to + i] += weight * (source[before + i] + source[after + i])
