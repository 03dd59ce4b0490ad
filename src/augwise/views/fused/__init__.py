"""The CPU renderer: each view goes through all its ops while it is in the processor's cache."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from augwise.data.pixels import Pixels
from augwise.views.formulas import blur_radius, luminance_weights, noise_table
from augwise.views.fused import colour, geometry
from augwise.views.fused.blur import blur
from augwise.views.fused.jit import ZERO, kernel
from augwise.views.plan import Plan


def render_fused(pixels: Pixels, plan: Plan, size: int, threads: int = 1) -> np.ndarray:
    """float32 [image, view, channel, size, size]. The result does not depend on `threads`."""
    images, views = plan.shape
    out = np.empty((images * views, pixels.channels * size * size), np.float32)
    boxes = plan.rows("crop")
    pitches = np.repeat(pixels.shapes[:, 1] * pixels.channels, views)
    starts = np.repeat(pixels.offsets, views) + boxes["top"] * pitches + boxes["left"] * pixels.channels
    low, high = np.array([pixels.range.low, pixels.range.high], np.float32)
    widest = int(boxes["width"].max())
    buffer = pixels.buffer.view()
    buffer.flags.writeable = False  # one compiled kernel then serves writable and read-only arrays
    arguments = (
        out,
        size,
        buffer,
        starts,
        pitches,
        np.tile(low, widest),
        np.tile(1 / (high - low), widest),
        luminance_weights(pixels.channels),
        blur_radius(size),
        noise_table() if "noise" in plan.columns else np.zeros(1, np.float32),
        max(widest, int(boxes["height"].max())),
        boxes,
        plan.orientation(),
        *(plan.rows(op) for op in ("jitter", "gray", "solarize", "blur", "noise")),
    )
    threads = min(threads, len(out))
    others = [_pool(os.getpid()).submit(_render, first, threads, *arguments) for first in range(1, threads)]
    _render(0, threads, *arguments)
    for other in others:
        other.result()
    return out.reshape(images, views, pixels.channels, size, size)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="augwise-views")


@kernel
def _render(
    first: int,
    stride: int,
    out: np.ndarray,
    size: int,
    buffer: np.ndarray,
    starts: np.ndarray,
    pitches: np.ndarray,
    lows: np.ndarray,
    gains: np.ndarray,
    luminance: np.ndarray,
    radius: int,
    noise: np.ndarray,
    longest_side: int,
    boxes: np.ndarray,
    orientations: np.ndarray,
    jitters: np.ndarray,
    grays: np.ndarray,
    solarizes: np.ndarray,
    blurs: np.ndarray,
    noises: np.ndarray,
) -> None:
    channels = len(luminance)
    most_taps = geometry.tap_count(longest_side, size)
    row_firsts, column_firsts = np.empty(size, np.uint32), np.empty(size, np.uint32)
    row_weights = np.empty(size * most_taps, np.float32)
    column_weights = np.empty(size * most_taps, np.float32)
    line = np.zeros(len(lows), np.float32)
    plane = np.empty(size * size, np.float32)
    blur_weights = np.empty(radius + 1, np.float32)
    tall = np.empty(size * (size + 2 * radius), np.float32)
    wide = np.empty_like(tall)

    for i in range(first, len(out), stride):
        view, height, width = out[i], np.int64(boxes[i].height), np.int64(boxes[i].width)
        row_taps = geometry.fill_taps(height, size, orientations[i, 0], row_firsts, row_weights)
        column_taps = geometry.fill_taps(width, size, orientations[i, 1], column_firsts, column_weights)
        for y in range(size):
            start = starts[i] + row_firsts[y] * pitches[i]
            geometry.blend_rows(
                buffer, start, pitches[i], width * channels, row_weights, y * row_taps, row_taps, lows, gains, line
            )
            geometry.blend_columns(line, channels, size, column_firsts, column_weights, column_taps, view, y)
        if orientations[i, 2]:
            geometry.transpose(view, channels, size)
        if jitters[i].on:
            colour.jitter(view, jitters[i].factors, jitters[i].order, luminance, plane)
        if grays[i].on:
            colour.saturate(view, ZERO, luminance, plane)
        if solarizes[i].on:
            colour.solarize(view, solarizes[i].threshold)
        if blurs[i].on:
            blur(view, size, blurs[i].sigma, blur_weights, tall, wide)
        if noises[i].on:
            colour.add_noise(view, noises[i].std, np.int64(noises[i].start), noise)
        colour.clip(view)  # rounding can lift a weighted sum just above 1
