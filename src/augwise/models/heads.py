"""Projection and prediction heads, which training uses and then discards."""

from __future__ import annotations

from itertools import pairwise

from torch import nn


def mlp(*widths: int, normalise_output: bool = False) -> nn.Sequential:
    """Linear layers between these widths, with BatchNorm and ReLU after each but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=not normalise_output))
    if normalise_output:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)
