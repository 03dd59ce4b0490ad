"""The torch form of each op after geometry: ([view, channel, row, column], their records) to views."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, pad

from augwise.views import formulas
from augwise.views.renderers.torch.transfer import per_view, send

PixelOp = Callable[[Tensor, np.ndarray], Tensor]


def apply_where(chosen: np.ndarray, op: PixelOp, views: Tensor, parameters: np.ndarray) -> Tensor:
    """Apply `op` to the chosen views, in place. The host picks them, so the device is never asked."""
    if not chosen.any():
        return views
    indices = send(np.flatnonzero(chosen), views.device)
    return views.index_copy_(0, indices, op(views.index_select(0, indices), parameters[chosen]))


def tilt(views: Tensor, rows: np.ndarray) -> Tensor:
    cos, sin, zero = np.cos(rows["radians"]), np.sin(rows["radians"]), np.zeros_like(rows["radians"])
    turns = send(np.array([[cos, -sin, zero], [sin, cos, zero]]).transpose(2, 0, 1), views.device)
    grid = affine_grid(turns, list(views.shape), align_corners=True)
    return grid_sample(views, grid, padding_mode="reflection", align_corners=True).clamp_(0, 1)


def texture(views: Tensor, rows: np.ndarray) -> Tensor:
    count, channels, size, _ = views.shape
    step = formulas.texture_dilation(size)
    kernels = send(formulas.texture_kernels(rows, channels), views.device).flatten(0, 1)
    planes = pad(views, (step,) * 4, mode="reflect").flatten(0, 1)[None]
    return conv2d(planes, kernels, dilation=step, groups=count).reshape(views.shape).clamp_(0, 1)


def stain(views: Tensor, rows: np.ndarray) -> Tensor:
    if views.shape[1] != 3:
        return views
    maps, logs = send(formulas.stain_maps(rows), views.device), views.clamp(min=float(formulas.DARKEST)).log_()
    return torch.baddbmm(maps[..., 3:], maps[..., :3], logs.flatten(2)).clamp_(max=0).exp_().view(views.shape)


def jitter(views: Tensor, rows: np.ndarray) -> Tensor:
    for turn in rows["order"].T:
        for kind, adjust in _ADJUSTMENTS.items():
            if kind != formulas.HUE or views.shape[1] == 3:
                views = apply_where(turn == kind, adjust, views, rows["factors"][:, kind])
    return views


def gain(views: Tensor, rows: np.ndarray) -> Tensor:
    return (views * send(rows["factors"][:, : views.shape[1], None, None], views.device)).clamp_(max=1)


def gamma(views: Tensor, rows: np.ndarray) -> Tensor:
    return views ** per_view(rows["power"], views)


def gray(views: Tensor, rows: np.ndarray) -> Tensor:
    return _luminance(views).clamp_(max=1).expand_as(views)


def dropout(views: Tensor, rows: np.ndarray) -> Tensor:
    return views * send(formulas.kept_channels(rows, views.shape[1])[..., None, None], views.device)


def solarize(views: Tensor, rows: np.ndarray) -> Tensor:
    return torch.where(views >= per_view(rows["threshold"], views), 1 - views, views)


def blur(views: Tensor, rows: np.ndarray) -> Tensor:
    count, channels, size, _ = views.shape
    radius = formulas.blur_radius(size)
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / rows["sigma"][:, None]) ** 2)
    kernels = np.repeat(kernels / kernels.sum(axis=1, keepdims=True), channels, axis=0)
    weights, groups = send(kernels.astype(np.float32), views.device), count * channels
    planes = pad(views, (radius,) * 4, mode="reflect").reshape(1, groups, size + 2 * radius, -1)
    planes = conv2d(planes, weights.view(groups, 1, -1, 1), groups=groups)
    planes = conv2d(planes, weights.view(groups, 1, 1, -1), groups=groups)
    return planes.reshape(views.shape).clamp_(max=1)


def noise(views: Tensor, rows: np.ndarray) -> Tensor:
    positions = torch.arange(views[0].numel(), device=views.device).view(views.shape[1:])
    indices = (per_view(rows["start"], views) + positions) % formulas.NOISE_TABLE_SIZE
    return (views + per_view(rows["std"], views) * _noise_table(views.device)[indices]).clamp_(0, 1)


PIXEL_OPS: dict[str, PixelOp] = {
    op.__name__: op for op in (tilt, texture, stain, jitter, gain, gamma, gray, dropout, solarize, blur, noise)
}


@cache
def _noise_table(device: torch.device) -> Tensor:
    return send(formulas.noise_table(), device)


def _luminance(views: Tensor) -> Tensor:
    weights = send(formulas.luminance_weights(views.shape[1]), views.device)
    return (views * weights.view(-1, 1, 1)).sum(dim=1, keepdim=True)


def _brightness(views: Tensor, factors: np.ndarray) -> Tensor:
    return (views * per_view(factors, views)).clamp_(0, 1)


def _contrast(views: Tensor, factors: np.ndarray) -> Tensor:
    mean = _luminance(views).mean(dim=(2, 3), keepdim=True)
    return torch.lerp(mean, views, per_view(factors, views)).clamp_(0, 1)


def _saturation(views: Tensor, factors: np.ndarray) -> Tensor:
    return torch.lerp(_luminance(views), views, per_view(factors, views)).clamp_(0, 1)


def _hue(views: Tensor, turns: np.ndarray) -> Tensor:
    """Hue is counted in sixths of the circle, with red, green and blue at 0, 2 and 4."""
    red, green, blue = views.split(1, dim=1)
    value = views.amax(dim=1, keepdim=True)
    chroma = value - views.amin(dim=1, keepdim=True)
    unit = chroma.clamp(min=1e-12)
    hue = torch.where(green == value, 2 + (blue - red) / unit, 4 + (red - green) / unit)
    hue = torch.where(red == value, (green - blue) / unit, hue) + 6 * per_view(turns, views)
    from_primaries = hue - torch.arange(0, 6, 2, device=views.device).view(3, 1, 1)
    distances = ((from_primaries + 3) % 6 - 3).abs()
    return (value - chroma * (distances - 1).clamp_(0, 1)).clamp_(min=0)


_ADJUSTMENTS: dict[int, PixelOp] = {
    formulas.BRIGHTNESS: _brightness,
    formulas.CONTRAST: _contrast,
    formulas.SATURATION: _saturation,
    formulas.HUE: _hue,
}
