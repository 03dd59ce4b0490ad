"""Projection and prediction heads, which training uses and then discards."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(*widths: int, normalise_output: bool = False) -> nn.Sequential:
    """Linear layers between these widths, with BatchNorm and ReLU after each but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=not normalise_output))
    if normalise_output:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)


class Spaces(nn.ModuleList):
    """One head per embedding space: [N,feature] to [N,space,D]. With `apart`, each reads its own share of the input."""

    def __init__(self, heads: Iterable[nn.Module], apart: bool) -> None:
        super().__init__(heads)
        self.apart = apart

    def forward(self, features: Tensor) -> Tensor:
        inputs = features.chunk(len(self), dim=1) if self.apart else [features] * len(self)
        return torch.stack([head(part) for head, part in zip(self, inputs, strict=True)], dim=1)
