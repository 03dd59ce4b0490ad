"""Gradient caching (Gao et al. 2021): the loss sees the whole batch, while memory holds one part's activations."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from augwise.device import safe_convolutions


def encode(encoder: nn.Module, views: Tensor, micro_batch: int | None) -> Tensor:
    """[image, view, channel, row, column] to [image * view, feature], `micro_batch` images at a time.

    Each part's activations are dropped, and made again when the gradient of its features is known.
    """
    if micro_batch is None:
        return encoder(views.flatten(0, 1))
    count = min(math.ceil(len(views) / micro_batch), len(views) // 2)  # BatchNorm needs two images
    parts = (part.flatten(0, 1) for part in views.tensor_split(max(1, count)))
    return torch.cat([checkpoint(encoder, part, use_reentrant=False, context_fn=_contexts) for part in parts])


def _contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
    """For the first pass and the second, which torch gives the first one's autocast but not our rule for it."""
    return nullcontext(), safe_convolutions()
