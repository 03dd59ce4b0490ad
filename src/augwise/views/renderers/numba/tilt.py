"""Turn one view by any angle, with bilinear interpolation and reflected borders."""

from __future__ import annotations

import numpy as np

from augwise.views.renderers.numba.jit import ONE, kernel, unsigned


@kernel
def tilt(view: np.ndarray, size: int, radians: np.float32, before: np.ndarray) -> None:
    """`before` is scratch space, at least as large as the view."""
    for i in range(len(view)):
        before[i] = view[i]
    cos, sin, middle = np.cos(radians), np.sin(radians), np.float32((size - 1) / 2)
    for y in range(size):
        for x in range(size):
            across, down = np.float32(x) - middle, np.float32(y) - middle
            left, rightwards = _cell(middle + cos * across - sin * down, size)
            top, downwards = _cell(middle + sin * across + cos * down, size)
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
