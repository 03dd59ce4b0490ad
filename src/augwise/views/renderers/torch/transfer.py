"""Send host arrays to a device without waiting for it."""

from __future__ import annotations

import numpy as np
import torch


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    # A copy: fields of records are strided, and torch refuses read-only memory.
    tensor = torch.from_numpy(array.flatten().reshape(array.shape))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)  # only pinned memory is kept alive during an asynchronous copy


def per_view(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """One value per view, shaped to broadcast over [view, channel, row, column]."""
    return send(values, like.device).view(-1, 1, 1, 1)
