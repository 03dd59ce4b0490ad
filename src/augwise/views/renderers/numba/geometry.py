"""Crop, antialiased resize, flips and rotation of one view. A view is flat: [channel * row * column].

The view is made in bands of LANES rows. Turning each tile of a band on its side lets the horizontal
pass work on whole vectors too, and separates the interleaved channels at no cost.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from augwise.views.renderers.numba.simd import (
    LANES,
    ONE,
    TILE,
    ZERO,
    kernel,
    larger,
    load,
    load_some,
    multiply,
    multiply_add,
    smaller,
    splat,
    store,
    transpose_tile,
)


class Source(NamedTuple):
    """Raw pixels. `gains` and `shifts` map one interleaved row to 0..1, and are padded by LANES."""

    buffer: np.ndarray
    channels: int
    gains: np.ndarray
    shifts: np.ndarray
    clips: bool  # some raw values would fall outside 0..1


class Filter(NamedTuple):
    """For each output pixel, its first source pixel and the weights of its taps."""

    firsts: np.ndarray
    weights: np.ndarray


@kernel
def empty_filter(longest: int, size: int) -> Filter:
    return Filter(np.empty(size, np.int64), np.empty(size * _tap_count(longest, size), np.float32))


@kernel
def fill_filter(filter_: Filter, length: int, reverse: bool) -> int:
    """The triangle filter that resizes `length` pixels, widened when shrinking. Returns its tap count."""
    firsts, weights = filter_
    size = len(firsts)
    taps, step = _tap_count(length, size), length / size
    reach = max(step, 1.0)
    for index in range(size):
        centre = ((size - 1 - index if reverse else index) + 0.5) * step - 0.5
        first = firsts[index] = min(max(int(centre - reach + 1), 0), length - taps)
        total = 0.0
        for tap in range(taps):
            total += max(0.0, reach - abs(first + tap - centre))
        for tap in range(taps):
            weights[index * taps + tap] = max(0.0, reach - abs(first + tap - centre)) * (1 / total)
    return taps


@kernel
def blend_rows(
    source: Source, start: int, pitch: int, width: int, rows: Filter, taps: int, top: int, band: np.ndarray
) -> None:
    """The vertical pass, for the output rows from `top` on. `band` becomes [column * channel * row]."""
    buffer, channels, gains, shifts, clips = source
    firsts, weights = rows
    for x in range(0, width * channels, LANES):
        gain, shift = load(gains, x), load(shifts, x)
        for y in range(top, min(top + LANES, len(firsts))):
            at, total = start + firsts[np.uint64(y)] * pitch + x, splat(ZERO)
            for tap in range(y * taps, (y + 1) * taps):
                value = load_some(buffer, at, len(buffer) - at)
                if clips:
                    value = smaller(larger(multiply_add(value, gain, shift), splat(ZERO)), splat(ONE))
                total = multiply_add(value, splat(weights[np.uint64(tap)]), total)
                at += pitch
            store(band, (x + y - top) * LANES, total if clips else multiply(total, gain), LANES)
        transpose_tile(band, x * LANES)


@kernel
def blend_columns(
    band: np.ndarray, channels: int, columns: Filter, taps: int, top: int, transposed: bool, view: np.ndarray
) -> None:
    """The horizontal pass, from `band` into the view. The band's last TILE values are scratch space."""
    firsts, weights = columns
    size, tile = len(firsts), len(band) - TILE
    for channel in range(channels):
        plane = channel * size * size
        for left in range(0, size, LANES):
            for x in range(left, min(left + LANES, size)):
                at, total = (firsts[np.uint64(x)] * channels + channel) * LANES, splat(ZERO)
                for tap in range(x * taps, (x + 1) * taps):
                    total = multiply_add(load(band, at), splat(weights[np.uint64(tap)]), total)
                    at += channels * LANES
                total = smaller(total, splat(ONE))  # rounding can lift the sum just above 1
                store(band, tile + (x - left) * LANES, total, LANES)
            first_row, first_column = (left, top) if transposed else (top, left)
            if not transposed:
                transpose_tile(band, tile)
            for row in range(min(LANES, size - first_row)):
                to = plane + (first_row + row) * size + first_column
                store(view, to, load(band, tile + row * LANES), size - first_column)


@kernel
def _tap_count(length: int, size: int) -> int:
    """The most source pixels under one filter."""
    return min(length, max(2, (2 * length + size - 1) // size))
