"""An image as a grid of patch features, at a size that keeps its aspect ratio, and how unusual each patch is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize

from augwise.data.decode.planes import MAX_ELONGATION
from augwise.models.backbones.base import Intermediate

# Images are cached at this many times the size that the model sees, so that resizing twice blurs them little.
_STORED_FACTOR = 1.5
# A patch is blended with its neighbours by this share, so that a fault on the edge between two counts in full.
_NEIGHBOURS_SHARE = 0.4
# This share of the image's mean is taken from each patch. Light then matters less, while a wrong image still shows.
_MEAN_SHARE = 0.5


class Layered(Protocol):
    """A network that shows its inner layers."""

    def intermediates(self, images: Tensor, indices: Sequence[int], *, norm: bool) -> list[Intermediate]: ...


class Layout(BaseModel):
    """What the encoder is given, and which of its layers is read."""

    model_config = ConfigDict(frozen=True)

    layer: int
    tile: tuple[int, int]  # the height and width of one pass through the encoder
    tiles: tuple[int, int]  # how many lie down the image, and across it
    pooling: int = 1  # this many features a side are averaged into a patch
    zoom: int = 1  # and this many pixels a side into one that the encoder is given

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that a whole image is resized to."""
        return self.zoom * self.tile[0] * self.tiles[0], self.zoom * self.tile[1] * self.tiles[1]

    @property
    def stored_side(self) -> int:
        factor = max(1, _STORED_FACTOR / self.zoom)
        return math.ceil(factor * max(min(self.shape), max(self.shape) / MAX_ELONGATION))

    def feature_maps(self, encoder: Layered, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """[N, feature, rows, columns] for each layer, of floats 0..1 [N,C,*shape]. Each patch has unit length."""
        if self.zoom > 1:
            images = avg_pool2d(images, self.zoom)
        down, across = self.tiles
        pieces = images.unflatten(3, (across, -1)).unflatten(2, (down, -1))
        pieces = pieces.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        maps = []
        for layer in encoder.intermediates(pieces, layers, norm=True):
            features = layer.patches.unflatten(0, (-1, down, across)).permute(0, 3, 1, 4, 2, 5)
            maps.append(normalize(features.flatten(4, 5).flatten(2, 3), dim=1))
        return maps

    def patches(self, encoder: Layered, images: Tensor) -> Tensor:
        """[N, rows, columns, feature] of floats 0..1 [N,C,*shape]. It exports to ONNX."""
        (features,) = self.feature_maps(encoder, images, [self.layer])
        if self.pooling > 1:
            features = avg_pool2d(features, self.pooling)
        around = avg_pool2d(features, 3, stride=1, padding=1, count_include_pad=False)
        features = (1 - _NEIGHBOURS_SHARE) * features + _NEIGHBOURS_SHARE * around
        features = features - _MEAN_SHARE * features.mean(dim=(2, 3), keepdim=True)
        return features.permute(0, 2, 3, 1)


class PatchDistances(nn.Module):
    """Patches [..., feature] to their Mahalanobis distances from the nearest centre of usual patches."""

    mean: Tensor  # [feature]
    whitening: Tensor  # [feature, feature]
    centres: Tensor  # [centre, feature], whitened

    def __init__(self, mean: Tensor, whitening: Tensor, centres: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", whitening)
        self.register_buffer("centres", centres)

    def forward(self, patches: Tensor) -> Tensor:
        points = (patches - self.mean) @ self.whitening
        to_centres = self.centres.square().sum(dim=1) - 2 * points @ self.centres.T
        return (points.square().sum(dim=-1) + to_centres.amin(dim=-1)).clamp(min=0).sqrt()
