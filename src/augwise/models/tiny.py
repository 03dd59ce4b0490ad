"""`tiny`: a backbone designed for what a CPU can train in minutes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, unfold

_PATCH, _FILTERS, _FEATURES = 4, 16, 512
_WHITENING_FLOOR = 3e-3
_MOST_PATCHES = 100_000


class Whitening(nn.Module):
    """A fixed first layer: the principal components of the data's patches, at equal variance, in both signs.

    Raw patches are nearly all brightness, and a learnt first layer spends much of a short run undoing that.
    This one needs no backward pass either.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(2 * _FILTERS, channels, _PATCH, _PATCH) / _PATCH)

    def fit(self, images: Tensor) -> None:
        """From normalised images [N,C,H,W]."""
        per_image = images[0, 0].numel() // _PATCH**2
        patches = unfold(images[: max(1, _MOST_PATCHES // per_image)], _PATCH, stride=_PATCH)
        patches = patches.transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + _WHITENING_FLOOR).sqrt()).T[-_FILTERS:]
        self.filters.copy_(torch.cat([filters, -filters]).view(self.filters.shape))

    def forward(self, images: Tensor) -> Tensor:
        return conv2d(images, self.filters, stride=2, padding=1).relu_()


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.unit = _unit(width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.unit(features)


class _MeanOverPositions(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.mean(dim=(2, 3))


class Tiny(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = Whitening(channels)
        self.early = nn.Sequential(_unit(2 * _FILTERS, 64, stride=2), _Residual(64))
        self.last = nn.Sequential(
            _unit(64, 128, stride=2),
            _unit(128, _FEATURES, kernel=1),
            _MeanOverPositions(),
            # Pooled ReLU outputs are all positive, and their common mean would dominate every cosine.
            nn.BatchNorm1d(_FEATURES, affine=False),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.last(self.early(self.stem(images)))
