"""What is known of each pixel: the encoder's patches say what is there, and filters say where exactly."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, pad

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY
from augwise.embeddings.patches import PatchExtractor, choose_layout
from augwise.models.encoder import Encoder
from augwise.models.framing import render_whole
from augwise.models.patches import Layout

# Outlines need more patches than faults do. With this many times the side, DINOv2 has about a thousand.
_FINER = 4 / 3
# The filters see a large image at up to this many times the side that the encoder sees.
_MOST_ZOOM = 2
# A scene is cut into tiles that the encoder sees pixel for pixel.
TILE_SIDE = 448
_OCTAVES = 5
# Added before a logarithm, so that the noise in black or flat places does not count.
_DARK = 0.05
_FLAT = 1e-5


class Features(NamedTuple):
    """Of whole images, and independent of any mask."""

    view: Tensor  # floats 0..1 [N,C,*layout.shape]
    tokens: Tensor  # [N, feature, rows, columns]: an early, a middle and the last layer
    embedding: Tensor  # [N, feature]: the last layer's mean, for the test for drift

    @classmethod
    def of(cls, encoder: Encoder, layout: Layout, view: Tensor) -> Features:
        """It exports to ONNX."""
        layers = [layout.layer // 2, layout.layer, encoder.num_layers - 1]
        maps = [each.float() for each in layout.feature_maps(encoder, view, layers)]
        tokens = torch.cat([stretched(each, maps[1].shape[2:]) for each in maps], dim=1)
        return cls(view, avg_pool2d(tokens, layout.pooling), maps[-1].mean(dim=(2, 3)))


def layout_for(encoder: Encoder, catalog: Catalog, short_side: int | None = None) -> Layout:
    """For the usual shape of the catalogue's images."""
    short_side = short_side or round(_FINER * min(choose_layout(encoder, catalog).shape))
    layout = choose_layout(encoder, catalog, short_side, for_close_ups=True)
    return layout.model_copy(update={"zoom": min(layout.zoom, _MOST_ZOOM)})


@dataclass(frozen=True)
class FeatureExtractor(PatchExtractor):
    """One image at a time, to the CPU."""

    def of_image(self, images: ImageSet, index: int) -> Features:
        return self.of_view(render_whole(images.batch(np.array([index])), self.layout.shape))

    def of_view(self, view: Tensor) -> Features:
        height, width = self.layout.shape
        memory = self.machine.explaining_memory(f"Images of {width} x {height} px", WHOLE_IMAGE_REMEDY)
        with memory, torch.no_grad(), self.machine.inference():
            found = Features.of(self.encoder, self.layout, view.to(self.machine.device))
        return Features(view, found.tokens.cpu(), found.embedding.cpu())


def stretched(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    """[N,C,*shape], by bilinear interpolation."""
    return maps if tuple(maps.shape[2:]) == tuple(shape) else interpolate(maps, list(shape), mode="bilinear")


def filter_maps(view: Tensor) -> list[Tensor]:
    """The colour, and then each level of a Laplacian pyramid with its energy. Each map covers the whole image.

    They are of logarithms, so that a shadow or a lamp's colour changes only the first.
    """
    logs = (view + _DARK).log()
    brightness = logs.mean(dim=1, keepdim=True)
    levels = [torch.cat([brightness, logs - brightness], dim=1)]
    levels.append(_blurred(levels[0]))
    for _ in range(_OCTAVES):
        halved = [max(1, length // 2) for length in levels[-1].shape[2:]]
        levels.append(_blurred(stretched(levels[-1], tuple(halved))))
    maps = [levels[1]]
    for finer, coarser in pairwise(levels):
        detail = finer - stretched(coarser, finer.shape[2:])
        energy = _blurred(detail.square().sum(dim=1, keepdim=True))
        maps.append(torch.cat([detail, (energy + _FLAT).log()], dim=1))
    return maps


def _blurred(maps: Tensor) -> Tensor:
    taps = maps.new_tensor([0.25, 0.5, 0.25])
    kernel = torch.outer(taps, taps).expand(maps.shape[1], 1, 3, 3)
    return conv2d(pad(maps, (1, 1, 1, 1), mode="replicate"), kernel, groups=maps.shape[1])
