"""What saving as JPEG does to views, computed on their own device. The lossless coding is left out."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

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


def constants(qualities: np.ndarray) -> list[np.ndarray]:
    """The arguments of `compress`, for views of these qualities from 1 to 100."""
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


def compress(
    views: Tensor, luma_steps: Tensor, chroma_steps: Tensor, cosines: Tensor, to_ycbcr: Tensor, to_rgb: Tensor
) -> Tensor:
    """Floats 0..1 [view, channel, size, size]. Bands other than RGB are each saved as a gray image."""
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
