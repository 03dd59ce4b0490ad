"""Crop, antialiased resize, flips and rotation of many views, as two batched matrix products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from augwise.data.pixels import Pixels
from augwise.views.plan import Plan

# Boxes are cut out as floats; this bounds that memory (512 MB) when large images meet a large batch.
_MOST_VALUES = 1 << 27


def resampling(pixels: Pixels, plan: Plan, size: int) -> tuple[Callable[..., Tensor], list[np.ndarray]]:
    """A function from the device's buffer to floats 0..1 [view, channel, size, size], and the arrays it also takes."""
    boxes, orientation = plan.rows("crop"), plan.orientation()
    lengths = np.stack([boxes["height"], boxes["width"]])  # [axis, view]
    (height, width), channels = lengths.max(axis=1).tolist(), pixels.channels
    limits = np.array([pixels.range.low, pixels.range.high], np.float32)

    def resample(
        buffer: Tensor, addresses: Tensor, limits: Tensor, transposed: Tensor, lengths: Tensor, backwards: Tensor
    ) -> Tensor:
        (starts, pitches), (low, high) = addresses, limits
        centres, reaches = filter_places(lengths, backwards, size)
        # Every box is cut as large as the largest: what lies outside its own sides gets no weight.
        lines = buffer.unfold(0, width * channels, 1)
        line_starts = starts + torch.minimum(torch.arange(height, device=buffer.device), lengths[0] - 1) * pitches

        def resample_some(part: slice) -> Tensor:
            raw = lines[line_starts[part]]
            values = (raw.int() & 0xFFFF if raw.dtype == torch.int16 else raw).float().unflatten(2, (width, channels))
            values = values.sub_(low).div_(high - low).clamp_(0, 1)
            down = _filters(lengths[0, part], centres[0, part], reaches[0, part], height)
            across = _filters(lengths[1, part], centres[1, part], reaches[1, part], width)
            return torch.einsum("nxw,nywc->ncyx", across, torch.einsum("nyh,nhwc->nywc", down, values))

        step = max(1, _MOST_VALUES // (height * width * channels))
        views = torch.cat([resample_some(slice(first, first + step)) for first in range(0, len(boxes), step)])
        if orientation[:, 2].any():
            views = torch.where(transposed.view(-1, 1, 1, 1), views.transpose(2, 3), views)
        return views.clamp_(0, 1).contiguous()

    addresses = np.stack(plan.box_addresses(pixels))[..., None]
    return resample, [addresses, limits, orientation[:, 2], lengths[..., None], orientation.T[:2, :, None]]


def filter_places(lengths: Tensor, backwards: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """From [axis, view, 1]: the centre of each output's filter in its box [axis, view, size], and its reach."""
    outputs = torch.arange(0.5, size, device=lengths.device)
    centres = torch.where(backwards, size - outputs, outputs).mul_(lengths).div_(size).sub_(0.5)
    return centres, (lengths / size).clamp_(min=1)


def _filters(lengths: Tensor, centres: Tensor, reaches: Tensor, longest: int) -> Tensor:
    """[view, size, longest]: triangle filters, widened when shrinking."""
    sources = torch.arange(longest, device=centres.device)
    weights = (reaches[..., None] - (sources - centres[..., None]).abs()).clamp_(min=0)
    weights *= sources < lengths[..., None]
    return weights / weights.sum(dim=2, keepdim=True)
