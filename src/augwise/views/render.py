"""Turn images and a plan into views, with the renderer that suits the device."""

from __future__ import annotations

from collections.abc import Callable
from itertools import dropwhile

import numpy as np
import torch
from torch.nn.functional import pad

from augwise.data.pixels import Pixels
from augwise.device import CPU, is_accelerator
from augwise.progress import Progress
from augwise.views.ops import OPS, SMALLEST_SIZE
from augwise.views.plan import Plan
from augwise.views.renderers.torch import finish, render_torch
from augwise.views.renderers.torch.transfer import margin


def render(
    pixels: Pixels, plan: Plan, size: int, device: torch.device = CPU, resident: torch.Tensor | None = None
) -> torch.Tensor:
    """Floats 0..1 [image, view, channel, size, size]. `resident` is an accelerator's copy of `pixels.buffer`."""
    plan = plan.zooming_by_crops()
    with torch.autocast(device.type, enabled=False):  # the caller's would round the pixels
        if is_accelerator(device):
            return render_torch(pixels, plan, size, device, resident)
        return _render_on_cpu(pixels, plan, size)


def _render_on_cpu(pixels: Pixels, plan: Plan, size: int) -> torch.Tensor:
    from augwise.views.renderers.numba import render_numba  # a verb that makes no view need not wait for Numba

    order = [name for name in OPS if name in plan.columns]
    rest = list(dropwhile(lambda name: OPS[name].has_kernel, order))
    fused = Plan({name: column for name, column in plan.columns.items() if name not in rest})
    views = torch.from_numpy(render_numba(pixels, fused, size, threads=torch.get_num_threads()))
    return finish(views.flatten(0, 1), plan, rest) if rest else views


def render_tensor(images: torch.Tensor, sample: Callable[[np.ndarray], Plan], size: int) -> torch.Tensor:
    """The views of uint8 or uint16 [N,H,W,C], made on their own device. `sample` gives the plan for their shapes."""
    if not is_accelerator(images.device):
        pixels = Pixels.from_array(images.numpy())
        return render(pixels, sample(pixels.shapes), size)
    deep = images.dtype == torch.uint16
    layout = Pixels.from_array(np.empty(images.shape, np.uint16 if deep else np.uint8))  # its values are never read
    resident = pad((images.view(torch.int16) if deep else images).flatten(), (0, margin(layout)))
    return render(layout, sample(layout.shapes), size, images.device, resident)


def as_bytes(views: torch.Tensor) -> np.ndarray:
    """Floats 0..1 [N,C,H,W] to uint8 [N,H,W,C]."""
    return views.movedim(1, -1).mul(255).round().byte().numpy()


def compile_kernels(pixels: Pixels, progress: Progress) -> None:
    """Before any bar or timing starts, and with a word on the wait."""
    with progress.if_slow("Compiling the code that makes views. The result is kept for later runs, if it can be."):
        render_clean(pixels, SMALLEST_SIZE)


def render_clean(pixels: Pixels, size: int, fraction: float = 1.0, device: torch.device = CPU) -> torch.Tensor:
    """Floats 0..1 [image, channel, size, size]: `fraction` of each image's central square, unchanged."""
    return render(pixels, Plan.clean(pixels.shapes, fraction), size, device)[:, 0]
