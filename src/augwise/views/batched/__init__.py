"""The renderer for any device: a fixed number of torch calls per batch, and none reads a result back."""

from __future__ import annotations

import torch

from augwise.data.pixels import Pixels
from augwise.views.batched.geometry import resample
from augwise.views.batched.pixel_ops import PIXEL_OPS, apply_where
from augwise.views.plan import Plan


def render_batched(pixels: Pixels, plan: Plan, size: int, device: torch.device) -> torch.Tensor:
    """float32 [image, view, channel, size, size]."""
    views = resample(pixels, plan, size, device)
    for name, op in PIXEL_OPS.items():
        rows = plan.rows(name)
        views = apply_where(rows["on"], op, views, rows)
    return views.unflatten(0, plan.shape)
