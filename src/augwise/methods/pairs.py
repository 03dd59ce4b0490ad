"""Find the pair of views that ArCL aligns."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize


@torch.no_grad()
def least_similar(first: Tensor, second: Tensor) -> Tensor:
    """For two [image, view, feature]: [image, (j, l)] with j != l and the lowest cosine of first[j] and second[l]."""
    with torch.autocast(first.device.type, enabled=False):
        cosines = normalize(first.float(), dim=-1) @ normalize(second.float(), dim=-1).transpose(1, 2)
    cosines.diagonal(dim1=1, dim2=2).fill_(math.inf)
    pairs, views = cosines.flatten(1).argmin(dim=1), first.shape[1]
    return torch.stack([pairs // views, pairs % views], dim=1)
