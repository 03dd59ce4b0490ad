"""Plain properties of images, which an op may erase and an encoder may ignore."""

from __future__ import annotations

import torch
from torch import Tensor


def properties(views: Tensor) -> dict[str, Tensor]:
    """Each [view, number]."""
    gray = views.mean(dim=1)
    down, across = gray.diff(dim=1)[:, :, 1:], gray.diff(dim=2)[:, 1:]
    energy = (down.square() + across.square()).mean(dim=(1, 2))[:, None] + 1e-8
    directions = torch.stack([down.square() - across.square(), 2 * down * across], dim=1).mean(dim=(2, 3))
    contrast = gray.std(dim=(1, 2))[:, None] + 1e-4
    coarse = torch.nn.functional.adaptive_avg_pool2d(gray, 3).flatten(1)
    return {
        "colour": (views - gray[:, None]).mean(dim=(2, 3)),
        "brightness": gray.mean(dim=(1, 2))[:, None],
        "contrast": contrast,
        "fine detail": (energy.sqrt() / contrast).log(),
        "orientation": directions / energy,
        "layout": (coarse - coarse.mean(dim=1, keepdim=True)) / contrast,
    }
