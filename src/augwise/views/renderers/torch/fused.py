"""Triton kernels for the two steps that take most calls on a GPU: resampling and colour jitter.

Each stands in for the torch form of the same name. A program works on one block of one view's
pixels, as a tile [channel, pixel].
"""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from augwise.views import formulas
from augwise.views.renderers.torch.geometry import filter_places
from augwise.views.renderers.torch.pixel_ops import Step

_TILE = 1024
_BRIGHTNESS, _CONTRAST, _SATURATION = map(tl.constexpr, (formulas.BRIGHTNESS, formulas.CONTRAST, formulas.SATURATION))


def tiling(channels: int) -> dict[str, int]:
    rows = triton.next_power_of_2(channels)
    return {"CHANNELS": channels, "ROWS": rows, "BLOCK": _TILE // rows}


def resample(
    size: int, buffer: Tensor, addresses: Tensor, limits: Tensor, transposed: Tensor, lengths: Tensor, backwards: Tensor
) -> Tensor:
    """It reads the integers where they lie, so no box is cut out first."""
    centres, reaches = filter_places(lengths, backwards, size)
    arrays = addresses, limits, transposed, lengths, centres, reaches
    channels, count = limits.shape[1], len(transposed)
    views, tile = centres.new_empty(count, channels, size, size), tiling(channels)
    with torch.cuda.device_of(views):
        resample_kernel[count, triton.cdiv(size**2, tile["BLOCK"])](views, buffer, *arrays, count, size, **tile)
    return views


def jitter(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(_jitter, [rows["order"], rows["factors"], formulas.luminance_weights(channels)])


def _jitter(views: Tensor, orders: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    """In place. Contrast needs the view's mean luminance at its turn, which a first pass sums block by block."""
    (count, channels), area = views.shape[:2], views[0, 0].numel()
    tile = tiling(channels)
    sums = views.new_empty(count, triton.cdiv(area, tile["BLOCK"]))
    with torch.cuda.device_of(views):
        jitter_kernel[sums.shape](views, orders, factors, weights, sums, area, MEASURE=True, **tile)
        jitter_kernel[sums.shape](views, orders, factors, weights, sums.sum(dim=1), area, MEASURE=False, **tile)
    return views


@triton.jit
def resample_kernel(
    views: tl.tensor,
    buffer: tl.tensor,
    addresses: tl.tensor,
    limits: tl.tensor,
    transposed: tl.tensor,
    lengths: tl.tensor,
    centres: tl.tensor,
    reaches: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    view, pixel, channel = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
        tl.arange(0, ROWS),
    )
    inside, real = pixel < size * size, channel < CHANNELS
    mask, turned = real[:, None] & inside[None, :], tl.load(transposed + view) != 0
    low = tl.load(limits + channel, real, other=0.0)[:, None]
    span = tl.load(limits + CHANNELS + channel, real, other=1.0)[:, None] - low
    start, pitch = tl.load(addresses + view), tl.load(addresses + count + view)
    height, width = tl.load(lengths + view), tl.load(lengths + count + view)
    reach_y, reach_x = tl.load(reaches + view), tl.load(reaches + count + view)
    y = tl.load(centres + view * size + tl.where(turned, pixel % size, pixel // size), inside, other=0.0)
    x = tl.load(centres + (count + view) * size + tl.where(turned, pixel // size, pixel % size), inside, other=0.0)

    total, weight_sum = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((BLOCK,), tl.float32)
    top, left = tl.floor(y - reach_y).to(tl.int32) + 1, tl.floor(x - reach_x).to(tl.int32) + 1
    for down in range(tl.ceil(2 * reach_y).to(tl.int32)):
        row = top + down
        row_weight = _triangle(row, y, reach_y, height)
        for across in range(tl.ceil(2 * reach_x).to(tl.int32)):
            column = left + across
            weight = row_weight * _triangle(column, x, reach_x, width)
            places = (start + row * pitch + column * CHANNELS)[None, :] + channel[:, None]
            raw = tl.load(buffer + places, mask & (weight > 0)[None, :], other=0).to(tl.int32) & 0xFFFF
            total += weight[None, :] * _clip((raw.to(tl.float32) - low) / span)
            weight_sum += weight
    places = (view * CHANNELS + channel[:, None]) * size * size + pixel[None, :]
    tl.store(views + places, _clip(total / weight_sum[None, :]), mask)


@triton.jit
def jitter_kernel(
    views: tl.tensor,
    orders: tl.tensor,
    factors: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    area: tl.tensor,
    MEASURE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    view, pixel, channel = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
        tl.arange(0, ROWS),
    )
    mask = (channel < CHANNELS)[:, None] & (pixel < area)[None, :]
    places = views + (view * CHANNELS + channel[:, None]) * area + pixel[None, :]
    values, shares = (
        tl.load(places, mask, other=0.0),
        tl.load(weights + channel, channel < CHANNELS, other=0.0)[:, None],
    )
    for turn in tl.static_range(4):
        kind = tl.load(orders + 4 * view + turn)
        factor = tl.load(factors + 4 * view + kind)
        luminance = tl.sum(values * shares, axis=0)[None, :]
        if kind == _BRIGHTNESS:
            values = _clip(values * factor)
        elif kind == _CONTRAST:
            if MEASURE:
                total = tl.sum(tl.where(mask, values * shares, 0.0))
                tl.store(sums + view * tl.num_programs(1) + tl.program_id(1), total)
            else:
                mean = tl.load(sums + view) / area
                values = _clip(mean + factor * (values - mean))
        elif kind == _SATURATION:
            values = _clip(luminance + factor * (values - luminance))
        elif CHANNELS == 3:
            values = _turn_hue(values, channel[:, None], factor)
    if not MEASURE:
        tl.store(places, values, mask)


@triton.jit
def _turn_hue(values: tl.tensor, channel: tl.tensor, turns: tl.tensor) -> tl.tensor:
    red = tl.sum(tl.where(channel == 0, values, 0.0), axis=0)[None, :]
    green = tl.sum(tl.where(channel == 1, values, 0.0), axis=0)[None, :]
    blue = tl.sum(tl.where(channel == 2, values, 0.0), axis=0)[None, :]
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    unit = tl.maximum(chroma, 1e-12)
    hue = tl.where(green == value, 2 + (blue - red) / unit, 4 + (red - green) / unit)
    from_primaries = tl.where(red == value, (green - blue) / unit, hue) + 6 * turns - 2 * channel
    distances = tl.abs(from_primaries - 6 * tl.floor((from_primaries + 3) / 6))
    return tl.maximum(value - chroma * _clip(distances - 1), 0.0)


@triton.jit
def _triangle(source: tl.tensor, centre: tl.tensor, reach: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.where((source >= 0) & (source < length), tl.maximum(reach - tl.abs(source - centre), 0.0), 0.0)


@triton.jit
def _clip(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, 0.0), 1.0)
