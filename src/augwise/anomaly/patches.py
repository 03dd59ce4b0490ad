"""An image as a grid of patch features, at a size that keeps its aspect ratio."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from augwise.data.catalog import Catalog
from augwise.data.decode.planes import MAX_ELONGATION
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.sources import sample_catalog
from augwise.device import Machine
from augwise.drift.statistics import pixel_statistics
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.framing import render_whole
from augwise.progress import Progress
from augwise.views.ops import SMALLEST_SIZE

# A larger image is shrunk to this area, since the time follows the number of patches.
_USUAL_PIXELS = 336 * 336
# But a long one keeps this short side, or a thin crack would vanish.
_USUAL_SHORT_SIDE = 224
# A strip is squeezed to this ratio of its sides, which bounds the time and the memory of one image.
_LONGEST_RATIO = 24
# Attention grows with the square of the patches, so a longer side is cut into tiles.
_LONGEST_TILE = 784
# A fine feature map is averaged down to about this many patches.
_MOST_PATCHES = 6400
# Images are cached at this many times the size that the model sees, so that resizing twice blurs them little.
_STORED_FACTOR = 1.5
# A patch is blended with its neighbours by this share, so that a fault on the edge between two counts in full.
_NEIGHBOURS_SHARE = 0.4
# This share of the image's mean is taken from each patch. Light then matters less, while a wrong image still shows.
_MEAN_SHARE = 0.5
# Stretching an image further than this gets a notice.
_MOST_STRETCH = 1.5
_IMAGES_FOR_SHAPE = 32
_PIXELS_PER_BATCH = 8 * 224 * 224


class Layout(BaseModel):
    """What the encoder is given, and which of its layers is read."""

    model_config = ConfigDict(frozen=True)

    layer: int
    tile: tuple[int, int]  # the height and width of one pass through the encoder
    tiles: tuple[int, int]  # how many lie down the image, and across it
    pooling: int = 1  # this many features a side are averaged into a patch

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that a whole image is resized to."""
        return self.tile[0] * self.tiles[0], self.tile[1] * self.tiles[1]

    @property
    def stored_side(self) -> int:
        return math.ceil(_STORED_FACTOR * max(min(self.shape), max(self.shape) / MAX_ELONGATION))

    @classmethod
    def choose(cls, encoder: Encoder, catalog: Catalog, short_side: int | None = None) -> Layout:
        """For the usual shape of the catalogue's images."""
        if not encoder.num_layers:
            raise InputError(
                f"{encoder.spec.backbone} does not show its patches. Give a MODEL such as hf:facebook/dinov2-small."
            )
        # Earlier layers see noise, and later ones have learnt to overlook small things.
        layer = (encoder.num_layers - 1) // 2
        size = encoder.spec.size
        stride = max(1, round(size / _grid(encoder, layer, (size, size))[0]))
        few = load_images(sample_catalog(catalog, _IMAGES_FOR_SHAPE), SMALLEST_SIZE, Progress(quiet=True))
        wanted = _wanted_shape(few.native_shapes, short_side, size)

        tiles = np.ceil(wanted / _LONGEST_TILE)
        tile = stride * np.rint(wanted / tiles / stride).clip(min=1)
        if not _takes(encoder, layer, tile):
            tiles = np.rint(wanted / size).clip(min=1)
            tile = np.array([size, size])
        patches = (tile * tiles).prod() / stride**2
        pooling = math.ceil(math.sqrt(patches / _MOST_PATCHES))
        return cls(layer=layer, tile=tile.astype(int).tolist(), tiles=tiles.astype(int).tolist(), pooling=pooling)

    def patches(self, encoder: Encoder, images: Tensor) -> Tensor:
        """[N, rows, columns, feature] of floats 0..1 [N,C,*shape]. It exports to ONNX."""
        down, across = self.tiles
        pieces = images.unflatten(3, (across, -1)).unflatten(2, (down, -1))
        pieces = pieces.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        features = encoder.intermediates(pieces, [self.layer], norm=True)[0].patches
        features = features.unflatten(0, (-1, down, across)).permute(0, 3, 1, 4, 2, 5)
        features = normalize(features.flatten(4, 5).flatten(2, 3), dim=1)
        if self.pooling > 1:
            features = avg_pool2d(features, self.pooling)
        around = avg_pool2d(features, 3, stride=1, padding=1, count_include_pad=False)
        features = (1 - _NEIGHBOURS_SHARE) * features + _NEIGHBOURS_SHARE * around
        features = features - _MEAN_SHARE * features.mean(dim=(2, 3), keepdim=True)
        return features.permute(0, 2, 3, 1)


def embeddings_of(patches: Tensor) -> Tensor:
    """[N, feature]: what the test for drift takes for an image's embedding."""
    return patches.mean(dim=(1, 2))


def _wanted_shape(native_shapes: np.ndarray, short_side: int | None, model_size: int) -> np.ndarray:
    """(height, width) with the images' usual aspect ratio. A small image is enlarged to the model's own size."""
    ratio = float(np.median(native_shapes[:, 0] / native_shapes[:, 1]))
    elongation = min(max(ratio, 1 / ratio), _LONGEST_RATIO)
    if short_side is None:
        usual = max(_USUAL_SHORT_SIDE, math.sqrt(_USUAL_PIXELS / elongation))
        native = float(np.median(native_shapes.min(axis=1)))
        short_side = round(max(model_size, min(native, usual)))
    return short_side * np.array([elongation, 1] if ratio > 1 else [1, elongation])


@torch.no_grad()
def _grid(encoder: Encoder, layer: int, shape: tuple[int, int]) -> torch.Size:
    blank = encoder.mean.new_zeros(1, encoder.spec.channels, *shape)
    return encoder.intermediates(blank, [layer])[0].patches.shape[2:]


def _takes(encoder: Encoder, layer: int, tile: np.ndarray) -> bool:
    """Many transformers take their own square and nothing else."""
    try:
        _grid(encoder, layer, (int(tile[0]), int(tile[1])))
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Batch:
    """Some images, on the CPU."""

    rows: slice  # of the indices that were asked for
    patches: Tensor
    statistics: Tensor


@dataclass(frozen=True)
class PatchExtractor:
    """Patches are hundreds of times larger than an embedding, so they come a batch at a time and are never cached."""

    encoder: Encoder  # on the machine's device
    layout: Layout
    machine: Machine
    progress: Progress

    @classmethod
    def of(cls, encoder: Encoder, layout: Layout, machine: Machine, progress: Progress) -> PatchExtractor:
        """It works on a copy, so that the caller's encoder stays where it is."""
        if machine.notice:
            progress.notice(machine.notice)
        encoder = copy.deepcopy(encoder).eval()
        machine.place(encoder)
        return cls(encoder, layout, machine, progress)

    def batches(self, images: ImageSet, indices: np.ndarray, label: str) -> Iterator[Batch]:
        height, width = self.layout.shape
        ratios = images.native_shapes[indices, 0] / images.native_shapes[indices, 1] / (height / width)
        if stretched := int((np.maximum(ratios, 1 / ratios) > _MOST_STRETCH).sum()):
            self.progress.notice(
                f"{stretched:,} images in {images.name} have another aspect ratio than the {width} x {height} px that "
                "the detector sees, so they are stretched. A detector for each shape of image does better."
            )
        step = max(1, _PIXELS_PER_BATCH // (height * width))
        memory = self.machine.explaining_memory(f"Images of {width} x {height} px", WHOLE_IMAGE_REMEDY)
        with self.progress.task(label, len(indices)) as advance, memory:
            for first in range(0, len(indices), step):
                rows = slice(first, first + step)
                views = render_whole(images.batch(indices[rows]), self.layout.shape)
                with torch.no_grad(), self.machine.inference():
                    patches = self.layout.patches(self.encoder, views.to(self.machine.device))
                yield Batch(rows, patches.cpu(), pixel_statistics(views))
                advance(len(views))
