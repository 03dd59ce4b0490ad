"""The renderer for any device. A batch takes one copy to it and a fixed number of calls, and nothing is read back.

The host first works out every step and the arrays that it needs. Those travel together, and then the steps run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from augwise.data.pixels import Pixels
from augwise.device import runs_triton
from augwise.views.ops import OPS
from augwise.views.plan import Plan
from augwise.views.renderers.torch.geometry import resampling
from augwise.views.renderers.torch.pixel_ops import PIXEL_OPS, Step, TorchForm
from augwise.views.renderers.torch.transfer import margin, send_together, signed


def render_torch(pixels: Pixels, plan: Plan, size: int, device: torch.device, resident: Tensor | None = None) -> Tensor:
    """float32 [image, view, channel, size, size]. With `resident`, the device has `pixels.buffer` already."""
    pixels = pixels.compact() if resident is None else pixels
    (resample, boxes), forms = resampling(pixels, plan, size), PIXEL_OPS
    if runs_triton(device):
        from augwise.views.renderers.torch import fused  # only torch for CUDA on Linux comes with Triton

        resample, forms = partial(fused.resample, size), forms | {"jitter": fused.jitter}
    steps = list(_steps(plan, list(OPS), pixels.channels, size, forms))
    buffers = [signed(pixels.buffer)] if resident is None else []
    sent, geometry, *arguments = send_together([buffers, boxes, *(step.arrays for step in steps)], device)
    views = resample(pad(sent[0], (0, margin(pixels))) if resident is None else resident, *geometry)
    return _run(steps, arguments, views).unflatten(0, plan.shape)


def finish(views: Tensor, plan: Plan, ops: Sequence[str]) -> Tensor:
    """Apply these ops, in place, to [view, channel, row, column] that the other renderer has begun."""
    steps = list(_steps(plan, ops, views.shape[1], views.shape[2], PIXEL_OPS))
    arguments = send_together([step.arrays for step in steps], views.device)
    return _run(steps, arguments, views).unflatten(0, plan.shape)


def _steps(plan: Plan, ops: Sequence[str], channels: int, size: int, forms: Mapping[str, TorchForm]) -> Iterator[Step]:
    """Each step's arrays start with the views that it changes. The host picks those, so the device is never asked."""
    for name in ops:
        if name in forms and name in plan.columns and len(on := np.flatnonzero((rows := plan.rows(name))["on"])):
            for step in forms[name](rows[on], channels, size):
                if len(chosen := on[step.among]):
                    yield Step(step.change, [chosen, *step.arrays])


def _run(steps: list[Step], arguments: list[list[Tensor]], views: Tensor) -> Tensor:
    for step, (chosen, *tensors) in zip(steps, arguments, strict=True):
        views.index_copy_(0, chosen, step.change(views.index_select(0, chosen), *tensors))
    return views
