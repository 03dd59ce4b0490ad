"""The small network that gives each pixel its class, and the smoothing that makes its edges follow the image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from augwise.data.region import Region
from augwise.segmentation.features import Features, filter_maps, stretched
from augwise.segmentation.masks import UNMARKED

# Each round of smoothing looks at the eight neighbours that lie this many pixels away.
_REACHES = (1, 2, 4)
# One whose colour differs as much as theirs do on average weighs e to the minus this.
_SELECTIVITY = 2.0
_TINY = 1e-6


class Head(nn.Module):
    """From `Features` to probabilities [N, class, *layout.shape], through one hidden layer. It exports to ONNX."""

    from_tokens: Tensor  # [hidden, feature]
    from_filters: Tensor  # [hidden, filter]
    hidden_bias: Tensor
    to_classes: Tensor  # [class, hidden]
    class_bias: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        """A KeyError says that one is missing."""
        super().__init__()
        for name in Head.__annotations__:
            self.register_buffer(name, tensors[name])

    def forward(self, features: Features) -> Tensor:
        shape = features.view.shape[2:]
        filters = torch.cat([stretched(each, shape) for each in filter_maps(features.view)], dim=1)
        # A linear map and an interpolation may swap places, and there are far fewer patches than pixels.
        hidden = stretched(_mixed(features.tokens, self.from_tokens, self.hidden_bias), shape)
        hidden += _mixed(filters, self.from_filters)
        logits = _mixed(hidden.relu_(), self.to_classes, self.class_bias)
        return along_edges(logits.softmax(dim=1), features.view)


def _mixed(maps: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return conv2d(maps, weights[:, :, None, None], bias)


def along_edges(probabilities: Tensor, view: Tensor) -> Tensor:
    """A joint bilateral filter: each pixel takes the mean of those neighbours that look like it."""
    for reach in _REACHES:
        distances = torch.cat([(each - view).square().sum(dim=1, keepdim=True) for each in _shifts(view, reach)], dim=1)
        weights = (distances * (-_SELECTIVITY / (distances.mean(dim=1, keepdim=True) + _TINY))).softmax(dim=1)
        shifts = _shifts(probabilities, reach)
        probabilities = torch.zeros_like(probabilities)
        for weight, shifted in zip(weights.split(1, dim=1), shifts, strict=True):
            probabilities.addcmul_(weight, shifted)
    return probabilities


def _shifts(maps: Tensor, reach: int) -> list[Tensor]:
    height, width = maps.shape[2:]
    padded = pad(maps, (reach,) * 4, mode="replicate")
    starts = (0, reach, 2 * reach)
    bands = [padded.narrow(2, top, height) for top in starts]
    return [band.narrow(3, left, width) for band in bands for left in starts]


def mask_of(probabilities: Tensor, shape: Sequence[int], ignore: Region | None = None) -> np.ndarray:
    """uint8 [*shape]: the likeliest class, from one image's probabilities [1, class, rows, columns].

    It takes one class at a time, since a photograph at its full size is large. The region to `ignore` is UNMARKED.
    """
    mask = np.zeros(shape, np.uint8)
    highest = np.zeros(shape, np.float32)
    for number, of_class in enumerate(probabilities.split(1, dim=1)):
        enlarged = stretched(of_class, tuple(map(int, shape)))[0, 0].numpy()
        mask[enlarged > highest] = number
        np.maximum(highest, enlarged, out=highest)
    if ignore:
        mask[ignore.mask(shape)] = UNMARKED
    return mask
