"""Get host arrays to a device in few copies, since each one costs more than most ops do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from augwise.data.pixels import Pixels
from augwise.device import to_device

_ALIGNMENT, _MOST_VALUES_AT_ONCE = 64, 1 << 26


def send(array: np.ndarray, device: torch.device) -> Tensor:
    return send_together([[array]], device)[0][0]


def send_together(groups: Sequence[Sequence[np.ndarray]], device: torch.device) -> list[list[Tensor]]:
    """The same groups as tensors. They travel as one block of bytes."""
    arrays = [array for group in groups for array in group]
    starts = np.cumsum([0, *(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]).tolist()
    block = torch.empty(starts[-1], dtype=torch.uint8)
    for array, start in zip(arrays, starts, strict=False):
        np.ndarray(array.shape, array.dtype, block.numpy(), start)[...] = array
    block = to_device(block, device)
    tensors = (
        block[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    )
    return [[next(tensors) for _ in group] for group in groups]


def signed(buffer: np.ndarray) -> np.ndarray:
    """Devices index uint16 poorly, so it travels as int16."""
    return buffer.view(np.int16) if buffer.dtype == np.uint16 else buffer


def margin(pixels: Pixels) -> int:
    """How many values must follow a device's copy of the buffer, since every box is cut as wide as the widest."""
    return int(pixels.shapes[:, 1].max()) * pixels.channels


def keep_on_device(pixels: Pixels, device: torch.device) -> Tensor:
    """The whole buffer, as the integers that it holds, for `render`'s `resident`."""
    buffer = signed(pixels.buffer)
    kept = torch.zeros(len(buffer) + margin(pixels), dtype=getattr(torch, buffer.dtype.name), device=device)
    for start in range(0, len(buffer), _MOST_VALUES_AT_ONCE):  # a mapped file need not fit in the host's memory
        part = torch.tensor(buffer[start : start + _MOST_VALUES_AT_ONCE])
        kept[start : start + len(part)].copy_(part)
    return kept
