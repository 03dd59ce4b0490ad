"""The torch form of each op after geometry: from the records of the views that it is on for, to its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, conv2d, grid_sample, interpolate, pad

from augwise.views import formulas
from augwise.views.renderers.torch.transfer import send

_BLOCK = 8
# The quantisation tables of the JPEG standard (ITU-T T.81, annex K), for brightness and for colour.
_LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_TABLE = np.full((_BLOCK, _BLOCK), 99)
_CHROMA_TABLE[:4, :4] = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])


class Step(NamedTuple):
    """`change` takes views [view, channel, row, column], then `arrays` as tensors, and returns the new views."""

    change: Callable[..., Tensor]
    arrays: list[np.ndarray]
    among: np.ndarray | slice = slice(None)  # of the op's views, if it changes only some


TorchForm = Callable[[np.ndarray, int, int], Iterator[Step]]


def _warp(views: Tensor, matrices: Tensor) -> Tensor:
    grid = affine_grid(matrices, list(views.shape), align_corners=True)
    return grid_sample(views, grid, padding_mode="reflection", align_corners=True).clamp_(0, 1)


def tilt(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    cos, sin, zero = np.cos(rows["radians"]), np.sin(rows["radians"]), np.zeros_like(rows["radians"])
    yield Step(_warp, [np.array([[cos, -sin, zero], [sin, cos, zero]]).transpose(2, 0, 1)])


def zoom(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    side, zero = rows["side"], np.zeros_like(rows["side"])
    matrices = np.array([[side, zero, 2 * rows["across"]], [zero, side, 2 * rows["down"]]])
    yield Step(_warp, [matrices.transpose(2, 0, 1)])


def texture(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    def convolve(views: Tensor, kernels: Tensor) -> Tensor:
        dilation = formulas.texture_dilation(size)
        planes = pad(views, (dilation,) * 4, mode="reflect").flatten(0, 1)[None]
        planes = conv2d(planes, kernels.flatten(0, 1), dilation=dilation, groups=len(views))
        return planes.reshape(views.shape).clamp_(0, 1)

    yield Step(convolve, [formulas.texture_kernels(rows, channels)])


def stain(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    def restain(views: Tensor, maps: Tensor) -> Tensor:
        logs = views.clamp(min=float(formulas.DARKEST)).log_()
        return torch.baddbmm(maps[..., 3:], maps[..., :3], logs.flatten(2)).clamp_(max=0).exp_().view(views.shape)

    if channels == 3:
        yield Step(restain, [formulas.stain_maps(rows)])


def jitter(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    weights = formulas.luminance_weights(channels)
    for turn in rows["order"].T:
        for kind, adjust in _ADJUSTMENTS.items():
            if kind != formulas.HUE or channels == 3:
                yield Step(adjust, [_per_view(rows["factors"][turn == kind, kind]), weights], among=turn == kind)


def gain(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(lambda views, factors: (views * factors).clamp_(max=1), [rows["factors"][:, :channels, None, None]])


def gamma(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(torch.pow, [rows["channel_powers"][:, :channels, None, None]])


def gray(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    def desaturate(views: Tensor, weights: Tensor) -> Tensor:
        return _luminance(views, weights).clamp_(max=1).expand_as(views)

    yield Step(desaturate, [formulas.luminance_weights(channels)])


def dropout(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(torch.mul, [formulas.kept_channels(rows, channels)[..., None, None]])


def solarize(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(lambda views, limits: torch.where(views >= limits, 1 - views, views), [_per_view(rows["threshold"])])


def blur(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    radius, groups = formulas.blur_radius(size), len(rows) * channels

    def convolve(views: Tensor, weights: Tensor) -> Tensor:
        planes = pad(views, (radius,) * 4, mode="reflect").reshape(1, groups, size + 2 * radius, -1)
        planes = conv2d(planes, weights.view(groups, 1, -1, 1), groups=groups)
        planes = conv2d(planes, weights.view(groups, 1, 1, -1), groups=groups)
        return planes.reshape(views.shape).clamp_(max=1)

    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / rows["sigma"][:, None]) ** 2)
    kernels = np.repeat(kernels / kernels.sum(axis=1, keepdims=True), channels, axis=0)
    yield Step(convolve, [kernels.astype(np.float32)])


def noise(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    def add(views: Tensor, starts: Tensor, deviations: Tensor) -> Tensor:
        positions = torch.arange(channels * size * size, device=views.device).view(channels, size, size)
        values = _noise_table(views.device)[(starts + positions) % formulas.NOISE_TABLE_SIZE]
        return (views + deviations * values).clamp_(0, 1)

    yield Step(add, [_per_view(rows["start"]), _per_view(rows["std"])])


def jpeg(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    yield Step(_compress, _jpeg_constants(rows["quality"]))


PIXEL_OPS: dict[str, TorchForm] = {
    op.__name__: op
    for op in (tilt, zoom, texture, stain, jitter, gain, gamma, gray, dropout, solarize, blur, noise, jpeg)
}


def _per_view(values: np.ndarray) -> np.ndarray:
    return values[:, None, None, None]


@cache
def _noise_table(device: torch.device) -> Tensor:
    return send(formulas.noise_table(), device)


def _luminance(views: Tensor, weights: Tensor) -> Tensor:
    return (views * weights.view(-1, 1, 1)).sum(dim=1, keepdim=True)


def _brightness(views: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    return (views * factors).clamp_(0, 1)


def _contrast(views: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    return torch.lerp(_luminance(views, weights).mean(dim=(2, 3), keepdim=True), views, factors).clamp_(0, 1)


def _saturation(views: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    return torch.lerp(_luminance(views, weights), views, factors).clamp_(0, 1)


def _hue(views: Tensor, turns: Tensor, weights: Tensor) -> Tensor:
    """Hue is counted in sixths of the circle, with red, green and blue at 0, 2 and 4."""
    red, green, blue = views.split(1, dim=1)
    value = views.amax(dim=1, keepdim=True)
    chroma = value - views.amin(dim=1, keepdim=True)
    unit = chroma.clamp(min=1e-12)
    hue = torch.where(green == value, 2 + (blue - red) / unit, 4 + (red - green) / unit)
    hue = torch.where(red == value, (green - blue) / unit, hue) + 6 * turns
    from_primaries = hue - torch.arange(0, 6, 2, device=views.device).view(3, 1, 1)
    distances = ((from_primaries + 3) % 6 - 3).abs()
    return (value - chroma * (distances - 1).clamp_(0, 1)).clamp_(min=0)


_ADJUSTMENTS = {
    formulas.BRIGHTNESS: _brightness,
    formulas.CONTRAST: _contrast,
    formulas.SATURATION: _saturation,
    formulas.HUE: _hue,
}


def _jpeg_constants(qualities: np.ndarray) -> list[np.ndarray]:
    """The arguments of `_compress`, for views of these qualities from 1 to 100."""
    positions = np.arange(_BLOCK)
    cosines = np.cos(np.pi * positions[:, None] * (positions + 0.5) / _BLOCK)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    arrays = [
        _quantisation_steps(_LUMA_TABLE, qualities),
        _quantisation_steps(_CHROMA_TABLE, qualities),
        cosines,
        _RGB_TO_YCBCR,
        np.linalg.inv(_RGB_TO_YCBCR),
    ]
    return [array.astype(np.float32) for array in arrays]


def _compress(
    views: Tensor, luma_steps: Tensor, chroma_steps: Tensor, cosines: Tensor, to_ycbcr: Tensor, to_rgb: Tensor
) -> Tensor:
    """What saving as JPEG does, less the lossless coding, to floats 0..1 [view, channel, size, size].

    Bands other than RGB are each saved as a gray image.
    """
    size = views.shape[-1]
    margin = -size % (2 * _BLOCK)
    levels = pad(views, (0, margin, 0, margin), mode="replicate") * 255 - 128
    if views.shape[1] == 3:
        ycbcr = torch.einsum("oc,nchw->nohw", to_ycbcr, levels)
        luma = _quantised(ycbcr[:, :1], luma_steps, cosines)
        # As cameras do, colour is kept at half the resolution.
        chroma = _quantised(avg_pool2d(ycbcr[:, 1:], 2), chroma_steps, cosines)
        chroma = interpolate(chroma, scale_factor=2, mode="bilinear")
        levels = torch.einsum("oc,nchw->nohw", to_rgb, torch.cat([luma, chroma], dim=1))
    else:
        levels = _quantised(levels, luma_steps, cosines)
    return ((levels[..., :size, :size] + 128) / 255).clamp_(0, 1)


def _quantisation_steps(table: np.ndarray, qualities: np.ndarray) -> np.ndarray:
    """[view, 1, 1, 1, 8, 8]: the table, scaled as libjpeg does."""
    percent = np.where(qualities < 50, 5000 // qualities, 200 - 2 * qualities)
    steps = (table * percent.reshape(-1, 1, 1, 1, 1, 1) + 50) // 100
    return steps.clip(1, 255)


def _quantised(planes: Tensor, steps: Tensor, cosines: Tensor) -> Tensor:
    """Round each block's discrete cosine transform to whole steps."""
    blocks = planes.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK)).transpose(3, 4)
    coefficients = cosines @ blocks @ cosines.T
    rounded = (coefficients / steps).round() * steps
    return (cosines.T @ rounded @ cosines).transpose(3, 4).reshape(planes.shape)
