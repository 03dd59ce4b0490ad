"""Crop, antialiased resize, flips and rotation of many views, as two batched matrix products."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from augwise.data.pixels import Pixels
from augwise.views.plan import Plan
from augwise.views.renderers.torch.transfer import per_view, send

# Boxes are cut out as floats; this bounds that memory (512 MB) when large images meet a large batch.
_MOST_VALUES = 1 << 27


def resample(pixels: Pixels, plan: Plan, size: int, device: torch.device) -> Tensor:
    """Floats 0..1 [view, channel, size, size]."""
    pixels = pixels.compact()
    boxes, orientation = plan.rows("crop"), plan.orientation()
    starts, pitches = plan.box_addresses(pixels)
    height, width, channels = int(boxes["height"].max()), int(boxes["width"].max()), pixels.channels

    # Devices index uint16 poorly, so it travels as int16. Every box is cut as large as the largest:
    # what lies outside its own sides gets no weight.
    deep = pixels.buffer.dtype == np.uint16
    buffer = send(pixels.buffer.view(np.int16) if deep else pixels.buffer, device)
    lines = pad(buffer, (0, width * channels)).unfold(0, width * channels, 1)
    box_rows = np.minimum(np.arange(height), boxes["height"][:, None] - 1)
    line_starts = send(starts[:, None] + box_rows * pitches[:, None], device)
    low, high = send(np.array([pixels.range.low, pixels.range.high], np.float32), device)

    def resample_some(part: slice) -> Tensor:
        raw = lines[line_starts[part]]
        values = (raw.int() & 0xFFFF if deep else raw).float().unflatten(2, (width, channels))
        values = values.sub_(low).div_(high - low).clamp_(0, 1)
        down = _filters(boxes["height"][part], orientation[part, 0], height, size, device)
        across = _filters(boxes["width"][part], orientation[part, 1], width, size, device)
        return torch.einsum("nxw,nywc->ncyx", across, torch.einsum("nyh,nhwc->nywc", down, values))

    step = max(1, _MOST_VALUES // (height * width * channels))
    views = torch.cat([resample_some(slice(first, first + step)) for first in range(0, len(boxes), step)])
    if orientation[:, 2].any():
        views = torch.where(per_view(orientation[:, 2], views), views.transpose(2, 3), views)
    return views.clamp_(0, 1).contiguous()


def _filters(lengths: np.ndarray, reverse: np.ndarray, longest: int, size: int, device: torch.device) -> Tensor:
    """[view, size, longest]: triangle filters, widened when shrinking."""
    steps = lengths[:, None] / size
    outputs = np.where(reverse[:, None], np.arange(size)[::-1], np.arange(size))
    centres = send(((outputs + 0.5) * steps - 0.5).astype(np.float32), device)
    reaches = send(np.maximum(steps, 1).astype(np.float32), device)
    sources = torch.arange(longest, device=device)
    weights = (reaches[..., None] - (sources - centres[..., None]).abs()).clamp_(min=0)
    weights *= sources < send(lengths, device).view(-1, 1, 1)
    return weights / weights.sum(dim=2, keepdim=True)
