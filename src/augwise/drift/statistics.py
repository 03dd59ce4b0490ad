"""Plain statistics of an image's pixels. They see what an encoder was trained to ignore, and a person can name them."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from augwise.embeddings.embedder import Embedder

# Added before a logarithm, so that the noise in a black image is no large change.
_LIGHT_FLOOR = 0.01
# The same for differences between pixels. It is about what rounding to 8 bits leaves.
_DETAIL_FLOOR = 0.001
# An image is blank if its gray values spread less than this: half a step of 8 bits.
_BLANK_SPREAD = 0.002
# An image is noise if pixels differ as much from the next as from those further off, or nearly. The ratio is 2 for
# white noise, over 1.3 once that has been shrunk, and under 1 for pictures.
_NOISE_SHARPNESS = 1.25
# Views are rendered in batches of about this many pixels.
_PIXELS_PER_BATCH = 16 * 224 * 224


class Statistic(IntEnum):
    """The columns. Each is the logarithm of a ratio, so a change by some factor moves every image alike."""

    BRIGHTNESS = 0
    CONTRAST = 1  # the spread of the gray values, over their mean
    SHARPNESS = 2  # differences between next pixels, over those between pixels further apart
    GRAIN = 3  # what alternates from pixel to pixel, over the differences between next pixels
    DIRECTION = 4  # differences along the rows, over those down the columns
    EDGE_LIGHT = 5  # the whole image's brightness, over that of its middle
    LEFT_LIGHT = 6  # the left half's brightness, over the right half's
    TOP_LIGHT = 7
    SATURATION = 8  # how much the colours vary, over the spread of the gray values
    FIRST_CHANNEL = 9  # from here on, each channel's brightness over that of them all


def pixel_statistics(views: Tensor) -> Tensor:
    """[N, statistic] of floats 0..1 [N,C,H,W], as an encoder takes them. It exports to ONNX."""
    views = views.float()
    height, width = views.shape[2:]
    gray = views.mean(dim=1, keepdim=True)
    brightness = _light(gray)
    spread = _spread(gray)

    across = _across(gray)
    down = _down(gray)
    fine = _detail(across) + _detail(down)
    halved = avg_pool2d(gray, 2)
    coarse = _detail(_across(halved)) + _detail(_down(halved))

    middle = gray[:, :, height // 4 : height - height // 4, width // 4 : width - width // 4]
    channel_light = views.mean(dim=(2, 3), keepdim=True) + _LIGHT_FLOOR
    # Each channel is first brought to the same brightness, so that a colour cast is no change of saturation.
    balanced = (views + _LIGHT_FLOOR) * (brightness[:, None, None, None] / channel_light)

    ratios = [
        brightness,
        spread / brightness,
        fine / coarse,
        _detail(_down(across)) / fine,
        _detail(across) / _detail(down),
        brightness / _light(middle),
        _light(gray[:, :, :, : width // 2]) / _light(gray[:, :, :, width // 2 :]),
        _light(gray[:, :, : height // 2]) / _light(gray[:, :, height // 2 :]),
        _spread(balanced - balanced.mean(dim=1, keepdim=True)) / spread,
    ]
    colours = channel_light.flatten(1) / brightness[:, None]
    return torch.cat([torch.stack(ratios, dim=1), colours], dim=1).log()


def is_blank(statistics: Tensor) -> Tensor:
    spread = (statistics[:, Statistic.BRIGHTNESS] + statistics[:, Statistic.CONTRAST]).exp() - _DETAIL_FLOOR
    return spread < _BLANK_SPREAD


def is_noise(statistics: Tensor) -> Tensor:
    return statistics[:, Statistic.SHARPNESS].exp() > _NOISE_SHARPNESS


def measure_statistics(
    embedder: Embedder, indices: np.ndarray | None = None, change: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """[image, statistic] of the views that the embedder gives its network, after `change` to them if there is one."""
    images = embedder.images
    indices = np.arange(len(images)) if indices is None else indices
    step = max(1, _PIXELS_PER_BATCH // embedder.size**2)
    statistics = torch.empty(len(indices), Statistic.FIRST_CHANNEL + images.channels)
    for first in range(0, len(indices), step):
        views = embedder.framing.render(images.batch(indices[first : first + step]), embedder.size)
        statistics[first : first + step] = pixel_statistics(change(views) if change else views)
    return statistics


def _across(planes: Tensor) -> Tensor:
    return planes[:, :, :, 1:] - planes[:, :, :, :-1]


def _down(planes: Tensor) -> Tensor:
    return planes[:, :, 1:] - planes[:, :, :-1]


def _light(planes: Tensor) -> Tensor:
    return planes.mean(dim=(1, 2, 3)) + _LIGHT_FLOOR


def _detail(differences: Tensor) -> Tensor:
    return differences.abs().mean(dim=(1, 2, 3)) + _DETAIL_FLOOR


def _spread(planes: Tensor) -> Tensor:
    centred = planes - planes.mean(dim=(2, 3), keepdim=True)
    return centred.square().mean(dim=(1, 2, 3)).sqrt() + _DETAIL_FLOOR
