"""What can be said without labels: which ops do nothing to these images, and what each of the others would erase."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.advice.proxy import ProxyModel
from augwise.advice.results import Erasure
from augwise.data.imageset import evenly_spaced
from augwise.theory.measures import movement
from augwise.views.policy import single_ops
from augwise.views.render import render, render_clean

_IMAGES, _ROUNDING = 500, 1e-9


def _properties(views: Tensor) -> dict[str, Tensor]:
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


def erasures(proxy: ProxyModel) -> dict[str, Erasure]:
    pixels = proxy.pixels.select(evenly_spaced(np.arange(len(proxy.pixels)), _IMAGES))
    clean, found = render_clean(pixels, proxy.size), {}
    before = _properties(clean)
    for op, policy in single_ops(pixels.channels).items():
        views = render(pixels, proxy.plan(pixels, policy, 1), proxy.size)[:, 0]
        found[op] = Erasure(
            movement=movement(clean.flatten(1), views.flatten(1), _ROUNDING),
            erases={
                name: min(1.0, movement(before[name], after, _ROUNDING) ** 2)
                for name, after in _properties(views).items()
            },
        )
    return found
