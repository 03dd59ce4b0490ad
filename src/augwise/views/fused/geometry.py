"""Crop, antialiased resize, flips and rotation of one view. A view is flat: [channel * row * column]."""

from __future__ import annotations

import numpy as np

from augwise.views.fused.jit import ONE, ZERO, kernel, unsigned


@kernel
def tap_count(length: int, size: int) -> int:
    """The most source pixels under one triangle filter."""
    return min(length, max(2, (2 * length + size - 1) // size))


@kernel
def fill_taps(length: int, size: int, reverse: bool, firsts: np.ndarray, weights: np.ndarray) -> int:
    """The filter that resizes `length` pixels to `size`, widened when shrinking. Returns its taps."""
    taps = tap_count(length, size)
    step = length / size
    reach = max(step, 1.0)
    for index in range(size):
        centre = ((size - 1 - index if reverse else index) + 0.5) * step - 0.5
        first = min(max(int(centre - reach + 1), 0), length - taps)
        firsts[index] = first
        total = ZERO
        for tap in range(taps):
            weight = np.float32(max(0.0, reach - abs(first + tap - centre)))
            weights[index * taps + tap] = weight
            total += weight
        for tap in range(taps):
            weights[index * taps + tap] /= total
    return taps


@kernel
def blend_rows(
    buffer: np.ndarray,
    start: int,
    pitch: int,
    count: int,
    weights: np.ndarray,
    first_weight: int,
    taps: int,
    lows: np.ndarray,
    gains: np.ndarray,
    line: np.ndarray,
) -> None:
    """The vertical pass: a weighted sum of `taps` source rows, each mapped to 0..1, into `line`."""
    for tap in range(0, taps, 2):
        paired = tap + 1 < taps
        upper = unsigned(start + tap * pitch)
        lower = unsigned(start + (tap + paired) * pitch)
        upper_weight = weights[first_weight + tap]
        lower_weight = weights[first_weight + tap + 1] if paired else ZERO
        kept = ONE if tap else ZERO
        for i in range(unsigned(count)):
            above = min(max((np.float32(buffer[upper + i]) - lows[i]) * gains[i], ZERO), ONE)
            below = min(max((np.float32(buffer[lower + i]) - lows[i]) * gains[i], ZERO), ONE)
            line[i] = kept * line[i] + upper_weight * above + lower_weight * below


@kernel
def blend_columns(
    line: np.ndarray,
    channels: int,
    size: int,
    firsts: np.ndarray,
    weights: np.ndarray,
    taps: int,
    view: np.ndarray,
    row: int,
) -> None:
    """The horizontal pass: the interleaved `line` into one row of each of the view's planes."""
    plane, out = unsigned(size * size), unsigned(row * size)
    one, two, three = unsigned(1), unsigned(2), unsigned(3)
    if channels == 3 and taps == 2:  # RGB that is enlarged: most views
        for x in range(unsigned(size)):
            at = unsigned(firsts[x]) * three
            left, right = weights[two * x], weights[two * x + one]
            view[out + x] = left * line[at] + right * line[at + three]
            view[out + plane + x] = left * line[at + one] + right * line[at + three + one]
            view[out + two * plane + x] = left * line[at + two] + right * line[at + three + two]
    elif channels == 3:
        for x in range(unsigned(size)):
            at = unsigned(firsts[x]) * three
            tap, last = x * unsigned(taps), (x + one) * unsigned(taps)
            red = green = blue = ZERO
            while tap < last:
                red += weights[tap] * line[at]
                green += weights[tap] * line[at + one]
                blue += weights[tap] * line[at + two]
                at += three
                tap += one
            view[out + x], view[out + plane + x], view[out + two * plane + x] = red, green, blue
    else:
        for channel in range(unsigned(channels)):
            for x in range(unsigned(size)):
                at = unsigned(firsts[x]) * unsigned(channels) + channel
                total = ZERO
                for tap in range(x * unsigned(taps), (x + one) * unsigned(taps)):
                    total += weights[tap] * line[at]
                    at += unsigned(channels)
                view[out + channel * plane + x] = total


@kernel
def transpose(view: np.ndarray, channels: int, size: int) -> None:
    side = unsigned(size)
    for channel in range(unsigned(channels)):
        plane = channel * side * side
        for y in range(side):
            for x in range(y):
                below, above = plane + y * side + x, plane + x * side + y
                view[below], view[above] = view[above], view[below]
