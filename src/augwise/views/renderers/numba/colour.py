"""The ops that change each pixel on its own, in place. A view is flat: [channel * pixel]."""

from __future__ import annotations

import numpy as np

from augwise.views.formulas import BRIGHTNESS, CONTRAST, DARKEST, SATURATION
from augwise.views.renderers.numba.simd import LANES, ONE, ZERO, kernel, load_some, multiply_add, splat, store, unsigned

TWO, FOUR, SIX, SIXTH = np.float32(2), np.float32(4), np.float32(6), np.float32(1 / 6)
TINY = np.float32(1e-12)


@kernel
def jitter(view: np.ndarray, factors: np.ndarray, order: np.ndarray, luminance: np.ndarray, plane: np.ndarray) -> None:
    for kind in order:
        factor = factors[kind]
        if kind == BRIGHTNESS:
            _scale_and_shift(view, factor, ZERO)
        elif kind == CONTRAST:
            _scale_and_shift(view, factor, (ONE - factor) * _mean_luminance(view, luminance, plane))
        elif kind == SATURATION:
            saturate(view, factor, luminance, plane)
        elif len(luminance) == 3 and factor != 0:
            pixels = len(plane)
            _turn_hue(view[:pixels], view[pixels : 2 * pixels], view[2 * pixels :], factor)


@kernel
def saturate(view: np.ndarray, factor: np.float32, luminance: np.ndarray, plane: np.ndarray) -> None:
    """Blend with the luminance; a factor of 0 gives gray. `plane` is scratch space."""
    pixels = unsigned(len(plane))
    plane[:] = ZERO
    for channel in range(len(luminance)):
        start, weight = unsigned(channel) * pixels, luminance[channel] * (ONE - factor)
        for i in range(pixels):
            plane[i] += weight * view[start + i]
    for channel in range(len(luminance)):
        start = unsigned(channel) * pixels
        for i in range(pixels):
            view[start + i] = min(max(factor * view[start + i] + plane[i], ZERO), ONE)


@kernel
def scale_channels(view: np.ndarray, factors: np.ndarray, channels: int) -> None:
    pixels = len(view) // channels
    for channel in range(channels):
        _scale_and_shift(view[channel * pixels : (channel + 1) * pixels], factors[channel], ZERO)


@kernel
def raise_to(view: np.ndarray, powers: np.ndarray, channels: int) -> None:
    pixels = len(view) // channels
    for channel in range(channels):
        plane, power = view[channel * pixels : (channel + 1) * pixels], powers[channel]
        for i in range(pixels):
            plane[i] = plane[i] ** power


@kernel
def restain(view: np.ndarray, mix: np.ndarray) -> None:
    """`mix` is [output, (red, green, blue, 1)], on the logarithm of the values."""
    pixels = len(view) // 3
    for i in range(len(view)):
        view[i] = np.log(max(view[i], DARKEST))
    for i in range(pixels):
        red, green, blue = view[i], view[pixels + i], view[2 * pixels + i]
        for c in range(3):
            view[c * pixels + i] = np.exp(min(mix[c, 0] * red + mix[c, 1] * green + mix[c, 2] * blue + mix[c, 3], ZERO))


@kernel
def solarize(view: np.ndarray, threshold: np.float32) -> None:
    for i in range(len(view)):
        view[i] = ONE - view[i] if view[i] >= threshold else view[i]


@kernel
def add_noise(view: np.ndarray, std: np.float32, start: int, table: np.ndarray) -> None:
    done = 0
    while done < len(view):
        count = min(len(view) - done, len(table) - start)
        part, noise = view[done : done + count], table[start : start + count]
        for i in range(count):
            part[i] = min(max(part[i] + std * noise[i], ZERO), ONE)
        done, start = done + count, 0


@kernel
def _scale_and_shift(view: np.ndarray, scale: np.float32, shift: np.float32) -> None:
    for i in range(len(view)):
        view[i] = min(max(scale * view[i] + shift, ZERO), ONE)


@kernel
def _mean_luminance(view: np.ndarray, luminance: np.ndarray, plane: np.ndarray) -> np.float32:
    """Summed in lanes, since the compiler may not reorder a plain sum."""
    pixels, totals, mean = len(plane), splat(ZERO), ZERO
    for channel in range(len(luminance)):
        weight = splat(luminance[channel])
        for i in range(0, pixels, LANES):
            totals = multiply_add(weight, load_some(view, channel * pixels + i, pixels - i), totals)
    store(plane, 0, totals, pixels)
    for lane in range(min(LANES, pixels)):
        mean += plane[lane]
    return mean / np.float32(pixels)


@kernel
def _turn_hue(reds: np.ndarray, greens: np.ndarray, blues: np.ndarray, turn: np.float32) -> None:
    """RGB to HSV and back without a branch. Hue is counted in sixths of the circle."""
    shift = SIX * turn
    for i in range(len(reds)):
        red, green, blue = reds[i], greens[i], blues[i]
        value = max(red, max(green, blue))
        chroma = value - min(red, min(green, blue))
        rise = green - blue if red == value else (blue - red if green == value else red - green)
        sector = ZERO if red == value else (TWO if green == value else FOUR)
        hue = sector + rise / max(chroma, TINY) + shift
        reds[i] = max(value - chroma * _absence(hue), ZERO)
        greens[i] = max(value - chroma * _absence(hue - TWO), ZERO)
        blues[i] = max(value - chroma * _absence(hue - FOUR), ZERO)


@kernel
def _absence(hue: np.float32) -> np.float32:
    """How much of a primary is missing at this hue from it: none within a sixth, all beyond two."""
    distance = abs(hue - SIX * np.rint(hue * SIXTH))
    return min(max(distance - ONE, ZERO), ONE)
