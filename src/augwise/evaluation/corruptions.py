"""augwise's own corruptions, in the four groups of Hendrycks and Dietterich (2019). They are not ImageNet-C's.

The maintained package for those takes only 8-bit gray or RGB images of 32 px or more, and needs desktop OpenCV.
These take floats 0..1 [N,C,S,S] on the CPU, with any channels, and their lengths are shares of the side.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

# Changing any corruption or level changes scores, and so raises this number.
SUITE = "augwise-1"
SEVERITIES = range(1, 6)

Corruption = Callable[[Tensor, float, Generator], Tensor]


def gaussian_noise(views: Tensor, std: float, random: Generator) -> Tensor:
    return views + std * torch.randn(views.shape, generator=random)


def shot_noise(views: Tensor, photons: float, random: Generator) -> Tensor:
    return torch.poisson(views * photons, random) / photons


def impulse_noise(views: Tensor, share: float, random: Generator) -> Tensor:
    draw = torch.rand(views.shape, generator=random)
    return torch.where(draw < share, (draw < share / 2).float(), views)


def defocus(views: Tensor, radius: float, random: Generator) -> Tensor:
    """The mean over a disc, sampled along a sunflower spiral."""
    points = torch.polar(radius * ((torch.arange(32) + 0.5) / 32).sqrt(), 2.39996 * torch.arange(32))
    return _mean_of_warps(views, [_grid(views) + 2 * offset for offset in torch.view_as_real(points)])


def motion_blur(views: Tensor, length: float, random: Generator) -> Tensor:
    angles = math.pi * torch.rand(len(views), 1, 1, generator=random)
    direction = torch.stack([angles.cos(), angles.sin()], dim=-1)
    return _mean_of_warps(views, [_grid(views) + along * direction for along in torch.linspace(-length, length, 16)])


def zoom_blur(views: Tensor, zoom: float, random: Generator) -> Tensor:
    return _mean_of_warps(views, [_grid(views) / factor for factor in torch.linspace(1, zoom, 16)])


def snow(views: Tensor, cover: float, random: Generator) -> Tensor:
    seeds = (torch.rand(len(views), 1, 32, 32, generator=random) < cover).float()
    flakes = 2 * motion_blur(interpolate(seeds, views.shape[2:], mode="bilinear"), 0.08, random)
    return torch.lerp(views, torch.ones(()), (flakes + 2 * cover).clamp(max=1))


def fog(views: Tensor, density: float, random: Generator) -> Tensor:
    patches = sum(_smooth_field(views, 1, cells, random) * 2 / cells for cells in (3, 6, 12))
    return torch.lerp(torch.tensor(0.8), views, torch.exp(-density * torch.sigmoid(torch.as_tensor(patches))))


def brightness(views: Tensor, lift: float, random: Generator) -> Tensor:
    return views + lift


def contrast(views: Tensor, factor: float, random: Generator) -> Tensor:
    return torch.lerp(views.mean(dim=(2, 3), keepdim=True), views, factor)


def elastic(views: Tensor, distance: float, random: Generator) -> Tensor:
    return _mean_of_warps(views, [_grid(views) + 2 * distance * _smooth_field(views, 2, 8, random).movedim(1, -1)])


def pixelate(views: Tensor, share: float, random: Generator) -> Tensor:
    coarse = interpolate(views, max(1, round(share * views.shape[2])), mode="bilinear", antialias=True)
    return interpolate(coarse, views.shape[2:], mode="nearest-exact")


def jpeg(views: Tensor, quality: float, random: Generator) -> Tensor:
    """RGB as a colour picture; other bands one by one."""

    def recode(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=int(quality))
        return np.asarray(Image.open(buffer))

    colour = views.shape[1] == 3
    pictures = (views.movedim(1, -1) if colour else views.flatten(0, 1)).mul(255).round().byte().numpy()
    recoded = torch.from_numpy(np.stack([recode(picture) for picture in pictures])) / 255
    return recoded.movedim(-1, 1) if colour else recoded.view(views.shape)


# By group: each corruption with its level at the five severities.
GROUPS: dict[str, dict[Corruption, tuple[float, ...]]] = {
    "noise": {
        gaussian_noise: (0.02, 0.04, 0.07, 0.11, 0.16),
        shot_noise: (800, 250, 90, 40, 18),
        impulse_noise: (0.005, 0.015, 0.03, 0.06, 0.1),
    },
    "blur": {
        defocus: (0.015, 0.025, 0.04, 0.055, 0.075),
        motion_blur: (0.05, 0.08, 0.12, 0.17, 0.24),
        zoom_blur: (1.06, 1.12, 1.2, 1.3, 1.45),
    },
    "weather": {
        snow: (0.01, 0.025, 0.045, 0.07, 0.1),
        fog: (0.4, 0.8, 1.3, 1.9, 2.7),
        brightness: (0.08, 0.16, 0.25, 0.35, 0.45),
    },
    "digital": {
        contrast: (0.7, 0.5, 0.35, 0.25, 0.15),
        elastic: (0.008, 0.015, 0.023, 0.032, 0.045),
        pixelate: (0.85, 0.7, 0.55, 0.42, 0.3),
        jpeg: (70, 45, 28, 16, 8),
    },
}


def corrupt(views: Tensor, corruption: Corruption, level: float, random: Generator) -> Tensor:
    return corruption(views.cpu(), level, random).clamp(0, 1).to(views.device)


def _grid(views: Tensor) -> Tensor:
    """Each pixel's own place, from -1 to 1."""
    return affine_grid(torch.eye(2, 3)[None], [1, *views.shape[1:]], align_corners=False)


def _mean_of_warps(views: Tensor, grids: list[Tensor]) -> Tensor:
    total = torch.zeros_like(views)
    for grid in grids:
        total += grid_sample(views, grid.expand(len(views), -1, -1, -1), padding_mode="reflection", align_corners=False)
    return total / len(grids)


def _smooth_field(views: Tensor, channels: int, cells: int, random: Generator) -> Tensor:
    coarse = torch.randn(len(views), channels, cells, cells, generator=random)
    return interpolate(coarse, views.shape[2:], mode="bicubic")
