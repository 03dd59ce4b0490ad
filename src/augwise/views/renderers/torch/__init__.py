"""The renderer for any device: a fixed number of torch calls per batch, and none reads a result back."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from augwise.data.pixels import Pixels
from augwise.views.ops import OPS
from augwise.views.plan import Plan
from augwise.views.renderers.torch.geometry import resample
from augwise.views.renderers.torch.pixel_ops import PIXEL_OPS, apply_where


def render_torch(pixels: Pixels, plan: Plan, size: int, device: torch.device) -> torch.Tensor:
    """float32 [image, view, channel, size, size]."""
    return finish(resample(pixels, plan, size, device), plan, list(OPS))


def finish(views: torch.Tensor, plan: Plan, ops: Sequence[str]) -> torch.Tensor:
    """Apply, in place, those of `ops` that follow the crop and the flips to [view, channel, row, column]."""
    for name in ops:
        if name in PIXEL_OPS and name in plan.columns:
            rows = plan.rows(name)
            views = apply_where(rows["on"], PIXEL_OPS[name], views, rows)
    return views.unflatten(0, plan.shape)
