"""The CPU renderer: each view goes through all its ops while it is in the processor's cache."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from augwise.data.pixels import PixelRange, Pixels
from augwise.views import formulas
from augwise.views.plan import Plan
from augwise.views.renderers.numba import colour, filters, geometry
from augwise.views.renderers.numba.simd import LANES, TILE, ZERO, kernel


def render_numba(pixels: Pixels, plan: Plan, size: int, threads: int = 1) -> np.ndarray:
    """float32 [image, view, channel, size, size]. The result does not depend on `threads`."""
    images, views = plan.shape
    out = np.empty((images * views, pixels.channels * size * size), np.float32)
    boxes = plan.rows("crop")
    low, high = np.array([pixels.range.low, pixels.range.high], np.float32)
    gain, repeats = 1 / (high - low), int(boxes["width"].max()) + LANES
    clips = pixels.range != PixelRange.full(pixels.buffer.dtype, pixels.channels)
    buffer = pixels.buffer.view()
    buffer.flags.writeable = False  # one compiled kernel then serves writable and read-only arrays
    textures = plan.rows("texture")
    no_kernels = np.zeros((0, pixels.channels, pixels.channels, 3, 3), np.float32)
    no_channels, stained = np.zeros((0, pixels.channels), np.float32), "stain" in plan.columns
    arguments = (
        out,
        size,
        geometry.Source(buffer, pixels.channels, np.tile(gain, repeats), np.tile(-low * gain, repeats), clips),
        *plan.box_addresses(pixels),
        formulas.luminance_weights(pixels.channels),
        formulas.blur_radius(size),
        formulas.noise_table() if "noise" in plan.columns else np.zeros(1, np.float32),
        int(max(boxes["width"].max(), boxes["height"].max())),
        boxes,
        plan.orientation(),
        textures,
        formulas.texture_kernels(textures, pixels.channels) if textures["strength"].any() else no_kernels,
        formulas.texture_dilation(size),
        formulas.stain_maps(plan.rows("stain")) if stained else np.zeros((0, 3, 4), np.float32),
        formulas.kept_channels(plan.rows("dropout"), pixels.channels) if "dropout" in plan.columns else no_channels,
        *map(plan.rows, ("tilt", "zoom")),
        *map(plan.rows, ("stain", "jitter", "gain", "gamma", "gray", "dropout", "solarize", "blur", "noise")),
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
    source: geometry.Source,
    starts: np.ndarray,
    pitches: np.ndarray,
    luminance: np.ndarray,
    radius: int,
    noise: np.ndarray,
    longest_box: int,
    boxes: np.ndarray,
    orientations: np.ndarray,
    textures: np.ndarray,
    texture_taps: np.ndarray,
    dilation: int,
    stain_maps: np.ndarray,
    kept_channels: np.ndarray,
    tilts: np.ndarray,
    zooms: np.ndarray,
    stains: np.ndarray,
    jitters: np.ndarray,
    gains: np.ndarray,
    gammas: np.ndarray,
    grays: np.ndarray,
    dropouts: np.ndarray,
    solarizes: np.ndarray,
    blurs: np.ndarray,
    noises: np.ndarray,
) -> None:
    rows, columns = geometry.empty_filter(longest_box, size), geometry.empty_filter(longest_box, size)
    band = np.zeros(len(source.gains) * LANES + TILE, np.float32)
    plane = np.empty(size * size, np.float32)
    blur_scratch = filters.empty_blur_scratch(size, radius)
    spare_view = filters.empty_spare_view(source.channels, size, dilation)

    for i in range(first, len(out), stride):
        view, height, width = out[i], np.int64(boxes[i].height), np.int64(boxes[i].width)
        row_taps = geometry.fill_filter(rows, height, orientations[i, 0])
        column_taps = geometry.fill_filter(columns, width, orientations[i, 1])
        for top in range(0, size, LANES):
            geometry.blend_rows(source, starts[i], pitches[i], width, rows, row_taps, top, band)
            geometry.blend_columns(band, source.channels, columns, column_taps, top, orientations[i, 2], view)
        if tilts[i].on:
            filters.warp(view, size, np.cos(tilts[i].radians), np.sin(tilts[i].radians), ZERO, ZERO, spare_view)
        if zooms[i].on:
            filters.warp(view, size, zooms[i].side, ZERO, zooms[i].across, zooms[i].down, spare_view)
        if textures[i].strength > 0:
            filters.convolve(view, size, dilation, texture_taps[i], spare_view)
        if stains[i].on and source.channels == 3:
            colour.restain(view, stain_maps[i])
        if jitters[i].on:
            colour.jitter(view, jitters[i].factors, jitters[i].order, luminance, plane)
        if gains[i].on:
            colour.scale_channels(view, gains[i].factors, source.channels)
        if gammas[i].on:
            colour.raise_to(view, gammas[i].channel_powers, source.channels)
        if grays[i].on:
            colour.saturate(view, ZERO, luminance, plane)
        if dropouts[i].on:
            colour.scale_channels(view, kept_channels[i], source.channels)
        if solarizes[i].on:
            colour.solarize(view, solarizes[i].threshold)
        if blurs[i].on:
            filters.blur(view, size, blurs[i].sigma, blur_scratch)
        if noises[i].on:
            colour.add_noise(view, noises[i].std, np.int64(noises[i].start), noise)
