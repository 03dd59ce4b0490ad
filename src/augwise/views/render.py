"""Turn images and a plan into views, with the renderer that suits the device."""

from __future__ import annotations

import torch

from augwise.data.pixels import Pixels
from augwise.views.batched import render_batched
from augwise.views.fused import render_fused
from augwise.views.plan import Plan

CPU = torch.device("cpu")


def render(pixels: Pixels, plan: Plan, size: int, device: torch.device = CPU) -> torch.Tensor:
    """Floats 0..1 [image, view, channel, size, size]."""
    if device.type == "cpu":
        return torch.from_numpy(render_fused(pixels, plan, size, threads=torch.get_num_threads()))
    return render_batched(pixels, plan, size, device)


def render_clean(pixels: Pixels, size: int, fraction: float = 1.0, device: torch.device = CPU) -> torch.Tensor:
    """Floats 0..1 [image, channel, size, size]: `fraction` of each image's central square, unchanged."""
    return render(pixels, Plan.clean(pixels.shapes, fraction), size, device)[:, 0]
