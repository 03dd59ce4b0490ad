"""The torch form of each op after geometry: from the records of the views that it is on for, to its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, pad

from augwise.views import formulas
from augwise.views.renderers.torch.jpeg import compress, constants
from augwise.views.renderers.torch.transfer import send


class Step(NamedTuple):
    """`change` takes views [view, channel, row, column], then `arrays` as tensors, and returns the new views."""

    change: Callable[..., Tensor]
    arrays: list[np.ndarray]
    among: np.ndarray | slice = slice(None)  # of the op's views, if it changes only some


TorchForm = Callable[[np.ndarray, int, int], Iterator[Step]]


def tilt(rows: np.ndarray, channels: int, size: int) -> Iterator[Step]:
    def turn(views: Tensor, matrices: Tensor) -> Tensor:
        grid = affine_grid(matrices, list(views.shape), align_corners=True)
        return grid_sample(views, grid, padding_mode="reflection", align_corners=True).clamp_(0, 1)

    cos, sin, zero = np.cos(rows["radians"]), np.sin(rows["radians"]), np.zeros_like(rows["radians"])
    yield Step(turn, [np.array([[cos, -sin, zero], [sin, cos, zero]]).transpose(2, 0, 1)])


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
    yield Step(compress, constants(rows["quality"]))


PIXEL_OPS: dict[str, TorchForm] = {
    op.__name__: op for op in (tilt, texture, stain, jitter, gain, gamma, gray, dropout, solarize, blur, noise, jpeg)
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
