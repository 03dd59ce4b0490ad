"""The layout that suits a folder's images, their patches under it, and what the usual patches look like."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.framing import render_whole
from augwise.models.patches import Layout, PatchDistances
from augwise.models.spec import EncoderSpec
from augwise.numerics import whitening
from augwise.progress import Progress
from augwise.sources import sample_catalog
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
# A close-up is cut from an image of at most this many times the side that is searched, which bounds the pixels kept.
_MOST_ZOOM = 3
# Stretching an image further than this gets a notice.
_MOST_STRETCH = 1.5
_IMAGES_FOR_SHAPE = 32
_PIXELS_PER_BATCH = 8 * 224 * 224

_MOST_CLUSTERED = 24_000
_PATCHES_PER_CENTRE = 32
_KMEANS_STEPS = 6
# The variance that is added in every direction, as a share of the mean variance. Without it, noise counts too much.
_RIDGE = 1.0
# Keeps a division finite where all patches are the same.
_TINY = 1e-6


def choose_layout(
    encoder: Encoder, catalog: Catalog, short_side: int | None = None, for_close_ups: bool = False
) -> Layout:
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
    layout = Layout(layer=layer, tile=tile.astype(int).tolist(), tiles=tiles.astype(int).tolist(), pooling=pooling)
    if not for_close_ups:
        return layout
    native = np.median(few.native_shapes.min(axis=1))
    return layout.model_copy(update={"zoom": int(np.clip(round(native / min(layout.shape)), 1, _MOST_ZOOM))})


def spec_under(layout: Layout, encoder: Encoder) -> EncoderSpec:
    """The encoder's spec, for whole images that are decoded large enough for the layout."""
    return encoder.spec.model_copy(
        update={"stored_side": layout.stored_side, "frame": "whole", "interpolation": "bicubic"}
    )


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
    views: Tensor  # the whole images, as they were resized


@dataclass(frozen=True)
class PatchExtractor:
    """Patches are hundreds of times larger than an embedding, so they come a batch at a time."""

    encoder: Encoder  # on the machine's device
    layout: Layout
    machine: Machine
    progress: Progress

    @classmethod
    def of(cls, encoder: Encoder, layout: Layout, machine: Machine, progress: Progress) -> Self:
        """It works on a copy, so that the caller's encoder stays where it is."""
        if machine.notice:
            progress.notice("machine", machine.notice)
        encoder = copy.deepcopy(encoder).eval()
        machine.place(encoder)
        return cls(encoder, layout, machine, progress)

    def patch_count(self) -> float:
        """Of one image."""
        layout = self.layout
        return _grid(self.encoder, layout.layer, layout.tile).numel() * math.prod(layout.tiles) / layout.pooling**2

    def notice_stretched(self, images: ImageSet, indices: np.ndarray) -> None:
        height, width = self.layout.shape
        ratios = images.native_shapes[indices, 0] / images.native_shapes[indices, 1] / (height / width)
        if stretched := int((np.maximum(ratios, 1 / ratios) > _MOST_STRETCH).sum()):
            self.progress.notice(
                "stretched",
                f"{stretched:,} images in {images.name} have another aspect ratio than the {width} x {height} px that "
                "the model is shown, so they are stretched. A fit for each shape of image does better.",
            )

    def batches(self, images: ImageSet, indices: np.ndarray, label: str) -> Iterator[Batch]:
        self.notice_stretched(images, indices)
        height, width = self.layout.shape
        step = max(1, _PIXELS_PER_BATCH * self.layout.zoom**2 // (height * width))
        memory = self.machine.explaining_memory(f"Images of {width} x {height} px", WHOLE_IMAGE_REMEDY)
        with self.progress.task(label, len(indices)) as advance, memory:
            for first in range(0, len(indices), step):
                rows = slice(first, first + step)
                views = render_whole(images.batch(indices[rows]), self.layout.shape)
                with torch.no_grad(), self.machine.inference():
                    patches = self.layout.patches(self.encoder, views.to(self.machine.device))
                yield Batch(rows, patches.cpu(), views)
                advance(len(views))


def fit_distances(patches: Tensor, rows: np.ndarray, most_centres: int) -> PatchDistances:
    """k-means on the patches of the images in `rows`, and one covariance for all the clusters."""
    per_image = patches.shape[1] * patches.shape[2]
    drawn = np.random.RandomState(0).permutation(len(rows) * per_image)[:_MOST_CLUSTERED]  # a frozen generator
    owners = rows[drawn // per_image]
    points = patches.flatten(1, 2)[owners, drawn % per_image]
    mean = points.mean(dim=0)
    points -= mean

    centres = _centres(points, owners, min(most_centres, len(points) // _PATCHES_PER_CENTRE))
    deviations = points - centres[torch.cdist(points, centres).argmin(dim=1)]
    covariance = (deviations.T @ deviations).double() / len(points)
    matrix = whitening(covariance, _RIDGE * covariance.diagonal().mean() + _TINY / len(covariance)).float()
    return PatchDistances(mean, matrix, centres @ matrix)


def _centres(points: Tensor, owners: np.ndarray, count: int) -> Tensor:
    """Of points whose mean is 0. A cluster from one image alone is dropped: it would give that image away."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    origin = torch.zeros(1, points.shape[1])
    if count <= 1:
        return origin
    kmeans = KMeans(count, init="random", n_init=1, max_iter=_KMEANS_STEPS, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # there are few distinct patches
        clusters = kmeans.fit_predict(points.numpy())
    pairs = np.unique(np.stack([clusters, owners]), axis=1)
    shared = np.bincount(pairs[0], minlength=count) > 1
    return torch.from_numpy(kmeans.cluster_centers_[shared]) if shared.any() else origin


def hottest_points(maps: Tensor, native_shapes: np.ndarray) -> np.ndarray:
    """[image, (x, y)]: the middle of each map's highest patch, in the pixels of the upright file."""
    rows, columns = np.unravel_index(maps.flatten(1).argmax(dim=1).numpy(), maps.shape[1:])
    x = (columns + 0.5) / maps.shape[2] * native_shapes[:, 1]
    y = (rows + 0.5) / maps.shape[1] * native_shapes[:, 0]
    return np.stack([x, y], axis=1).astype(np.int64)
