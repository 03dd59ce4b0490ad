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
# The same for the saturation, which is 0 in a gray image.
_SATURATION_FLOOR = 0.05
# An image is blank if its gray values spread less than this: half a step of 8 bits.
_BLANK_SPREAD = 0.002
_LABEL = "Measuring pixels"


class Statistic(IntEnum):
    """The columns. Nearly all are the logarithm of a ratio, so a change by some factor moves every image alike."""

    BRIGHTNESS = 0
    CONTRAST = 1  # the spread of the gray values, over their mean
    SHARPNESS = 2  # differences between next pixels, over those in the image at half its size
    GRAIN = 3  # what alternates from pixel to pixel, over the differences between next pixels
    DIRECTION = 4  # differences along the rows, over those down the columns
    EDGE_LIGHT = 5  # the whole image's brightness, over that of its middle
    LEFT_LIGHT = 6  # the left half's brightness, over the right half's
    TOP_LIGHT = 7
    SATURATION = 8  # how much the colours vary, over the spread of the gray values
    # These describe the texture.
    FINE_TEXTURE = 9  # the sharpness of the image at half its size
    COARSE_TEXTURE = 10  # and at a quarter
    COLOUR_TEXTURE = 11  # how quickly the colours vary
    FEW_EDGES = 12  # high where a few strong edges cross flat areas
    FEW_SPOTS = 13  # high where a few gray values lie far from the rest
    SKEW = 14  # positive where those are the bright ones


def channel_columns(statistics: Tensor) -> tuple[slice, slice]:
    """After the named columns come each channel's brightness, and then each one's spread, over those of the gray."""
    channels = (statistics.shape[-1] - len(Statistic)) // 2
    return slice(len(Statistic), len(Statistic) + channels), slice(len(Statistic) + channels, None)


def pixel_statistics(views: Tensor) -> Tensor:
    """[N, statistic] of floats 0..1 [N,C,H,W], as an encoder takes them. It exports to ONNX."""
    views = views.float()
    height, width = views.shape[2:]
    gray = views.mean(dim=1, keepdim=True)
    half = _halved(gray)
    quarter = _halved(half)
    middle = gray[:, :, height // 4 : height - height // 4, width // 4 : width - width // 4]
    brightness = _light(gray)
    spread = _spread(gray)
    deviations = _centred(gray)
    across = _across(gray)
    along_rows = _size(across)
    down_columns = _size(_down(gray))

    channel_light = views.mean(dim=(2, 3), keepdim=True) + _LIGHT_FLOOR
    channel_spread = _centred(views).square().mean(dim=(2, 3)).sqrt() + _DETAIL_FLOOR
    # Each channel is first brought to the same brightness, so that a colour cast is no change of saturation.
    balanced = (_halved(views) + _LIGHT_FLOOR) * (brightness[:, None, None, None] / channel_light)
    colours = balanced - balanced.mean(dim=1, keepdim=True)
    colour_spread = _spread(colours)
    skewness = (deviations * deviations.square()).mean(dim=(1, 2, 3)) / spread**3

    ratios = {
        Statistic.BRIGHTNESS: brightness,
        Statistic.CONTRAST: spread / brightness,
        Statistic.SHARPNESS: (along_rows + down_columns) / _detail(half),
        Statistic.GRAIN: _size(_down(across)) / (along_rows + down_columns),
        Statistic.DIRECTION: along_rows / down_columns,
        Statistic.EDGE_LIGHT: brightness / _light(middle),
        Statistic.LEFT_LIGHT: _light(gray[:, :, :, : width // 2]) / _light(gray[:, :, :, width // 2 :]),
        Statistic.TOP_LIGHT: _light(gray[:, :, : height // 2]) / _light(gray[:, :, height // 2 :]),
        Statistic.SATURATION: (colour_spread - _DETAIL_FLOOR) / spread + _SATURATION_FLOOR,
        Statistic.FINE_TEXTURE: _detail(half) / _detail(quarter),
        Statistic.COARSE_TEXTURE: _detail(quarter) / _detail(_halved(quarter)),
        Statistic.COLOUR_TEXTURE: _detail(colours) / colour_spread,
        Statistic.FEW_EDGES: (_spread(_across(half)) + _spread(_down(half))) / _detail(half),
        Statistic.FEW_SPOTS: spread / _size(deviations),
        # The logarithm of this is a quarter of the inverse hyperbolic sine, which tames the skewness's long tails.
        Statistic.SKEW: (skewness + (skewness.square() + 1).sqrt()).clamp(min=1e-3) ** 0.25,
    }
    named = torch.stack([ratios[statistic] for statistic in Statistic], dim=1)
    by_channel = [channel_light.flatten(1) / brightness[:, None], channel_spread / spread[:, None]]
    return torch.cat([named, *by_channel], dim=1).log()


def is_blank(statistics: Tensor) -> Tensor:
    spread = (statistics[:, Statistic.BRIGHTNESS] + statistics[:, Statistic.CONTRAST]).exp() - _DETAIL_FLOOR
    return spread < _BLANK_SPREAD


def roughness(statistics: Tensor) -> Tensor:
    """[N, 3]: the sharpness at three sizes. Noise has 1.5 to 2 at the size of its grains, and pictures under 1.2."""
    columns = (Statistic.SHARPNESS, Statistic.FINE_TEXTURE, Statistic.COARSE_TEXTURE)
    return torch.stack([statistics[:, column] for column in columns], dim=1).exp()


def measure_statistics(embedder: Embedder, indices: np.ndarray | None = None) -> Tensor:
    """[image, statistic] of the views that the embedder gives its network. They are cached as embeddings are."""
    return embedder.measured(indices, "pixel statistics", pixel_statistics, _LABEL)


def measure_changed(embedder: Embedder, indices: np.ndarray, name: str, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The same after a change to the views, as in `Embedder.changed`."""
    return embedder.measured(
        indices, f"pixel statistics, {name}", lambda views: pixel_statistics(change(views)), _LABEL
    )


def _halved(planes: Tensor) -> Tensor:
    """The smallest stay as they are, so that there are always next pixels to compare."""
    return avg_pool2d(planes, 2) if min(planes.shape[2:]) >= 4 else planes


def _across(planes: Tensor) -> Tensor:
    return planes[:, :, :, 1:] - planes[:, :, :, :-1]


def _down(planes: Tensor) -> Tensor:
    return planes[:, :, 1:] - planes[:, :, :-1]


def _centred(planes: Tensor) -> Tensor:
    return planes - planes.mean(dim=(2, 3), keepdim=True)


def _light(planes: Tensor) -> Tensor:
    return planes.mean(dim=(1, 2, 3)) + _LIGHT_FLOOR


def _size(differences: Tensor) -> Tensor:
    return differences.abs().mean(dim=(1, 2, 3)) + _DETAIL_FLOOR


def _detail(planes: Tensor) -> Tensor:
    return _size(_across(planes)) + _size(_down(planes))


def _spread(planes: Tensor) -> Tensor:
    return _centred(planes).square().mean(dim=(1, 2, 3)).sqrt() + _DETAIL_FLOOR
