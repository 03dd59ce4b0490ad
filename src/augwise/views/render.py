"""Turn images and a plan into views, with the renderer that suits the device."""

from __future__ import annotations

from itertools import dropwhile

import numpy as np
import torch

from augwise.data.pixels import Pixels
from augwise.progress import Progress
from augwise.views.custom import CustomOp
from augwise.views.ops import OPS, SMALLEST_SIZE
from augwise.views.plan import Plan
from augwise.views.renderers.numba import render_numba
from augwise.views.renderers.torch import finish, render_torch

CPU = torch.device("cpu")


def render(pixels: Pixels, plan: Plan, size: int, device: torch.device = CPU) -> torch.Tensor:
    """Floats 0..1 [image, view, channel, size, size]."""
    if device.type != "cpu":
        return render_torch(pixels, plan, size, device)
    # A user's op has no kernel, so it and the ops after it take their torch form.
    order = [name for name in OPS if name in plan.columns]
    rest = list(dropwhile(lambda name: not issubclass(OPS[name], CustomOp), order))
    fused = Plan({name: column for name, column in plan.columns.items() if name not in rest})
    views = torch.from_numpy(render_numba(pixels, fused, size, threads=torch.get_num_threads()))
    return finish(views.flatten(0, 1), plan, rest) if rest else views


def as_bytes(views: torch.Tensor) -> np.ndarray:
    """Floats 0..1 [N,C,H,W] to uint8 [N,H,W,C]."""
    return views.movedim(1, -1).mul(255).round().byte().numpy()


def compile_kernels(pixels: Pixels, progress: Progress) -> None:
    """Before any bar or timing starts, and with a word on the wait."""
    with progress.if_slow("Compiling the code that makes views. This is needed only once."):
        render_clean(pixels, SMALLEST_SIZE)


def render_clean(pixels: Pixels, size: int, fraction: float = 1.0, device: torch.device = CPU) -> torch.Tensor:
    """Floats 0..1 [image, channel, size, size]: `fraction` of each image's central square, unchanged."""
    return render(pixels, Plan.clean(pixels.shapes, fraction), size, device)[:, 0]
