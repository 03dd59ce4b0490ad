"""Learn where to take close-ups, from a few images and no labels, and cut them as a data set of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.loading import load_images
from augwise.data.pixels import Pixels
from augwise.data.reading import Conversion
from augwise.device import Machine
from augwise.embeddings.cache import EmbeddingCache
from augwise.embeddings.patches import PatchExtractor, choose_layout, fit_distances
from augwise.models.close_up import CloseUp, CloseUpInfo, blurred, patch_places
from augwise.models.encoder import Encoder
from augwise.models.framing import as_pixels, render_whole
from augwise.models.patches import Layout
from augwise.progress import Progress

_IMAGES_PER_SHARD = 64  # a command that is stopped loses no more

# Images are large from this many times the side that a pretrained model sees.
_LARGE = 2
_USUAL_SIZE = 224
# One layout serves all, so this share of them must be within a factor of `_SAME_ASPECT` of the usual aspect ratio.
_ALIKE_SHARE = 0.8
_SAME_ASPECT = 1.2
FEWEST_IMAGES = 16  # fewer cannot show what is usual
_MOST_IMAGES = 48
_MOST_PATCHES = 96_000  # of all those images: 74 MB in the cache, for DINOv2-S
_CENTRES = 64
_FAULT_WINDOW = 112  # in the pixels that the encoder searches, which a close-up then doubles

_REFINING_STEPS = 5
# Peaks that lie within this share of the short side are of one thing.
_REACH = 0.25
# An image has its object once if the next peak is under this share of the first. Blood fields have 0.2 to 0.4, and
# surfaces without an object over 0.6.
_MOST_SECOND_PEAK = 0.55
_CORE_SHARE = 0.5  # patches over this share of the peak are learnt from
_BODY_SHARE = 0.25  # and those over this share give the object's size
_WINDOW_PER_SIDE = 1.4  # of a square as large as the object. More takes in its neighbours, and less cuts it off
_SMALLEST_WINDOW = 4  # in patches

# What is asked of an object that stands out.
_LARGEST_SHARE = 0.25  # of the image's area, for its window
_LEAST_ROAMING = 0.18  # the deviation of its place, as a share of the room. An even spread has 0.29
_LEAST_STANDING_OUT = 0.7  # the share of images in which it is the least like the rest

_TINY = 1e-9


@dataclass(frozen=True)
class Windows:
    """A store that cuts each close-up when it is asked for, so that only its corner is kept."""

    whole: ImageSet
    close_up: CloseUp
    corners: Tensor  # [image, (top, left)]
    size: int

    @property
    def shapes(self) -> np.ndarray:
        return np.full((len(self.whole), 2), self.size, np.int64)

    @property
    def channels(self) -> int:
        return self.whole.channels

    def as_images(self) -> ImageSet:
        places = np.hstack([self.corners.numpy(), np.full(self.corners.shape, self.close_up.info.window)])
        boxes = places / np.tile(self.close_up.layout.shape, 2)
        return self.whole.cut(boxes, keys_under(self.close_up, self.whole), self)

    def select(self, indices: np.ndarray) -> Pixels:
        views = torch.empty(len(indices), self.channels, self.size, self.size)
        for row, index in enumerate(np.asarray(indices)[:, None]):
            image = render_whole(self.whole.batch(index), self.close_up.layout.shape)
            views[row] = self.close_up.cut(image, self.corners[index], self.size)[0]
        return as_pixels(views)


def keys_under(close_up: CloseUp | None, images: ImageSet) -> np.ndarray:
    """The `keys` of the images' close-ups, which are known without a search."""
    if close_up is None or images.whole:
        return images.keys
    return images.keys ^ np.uint64(int(close_up.fingerprint(), 16))


def as_framed(encoder: Encoder, images: ImageSet, machine: Machine, progress: Progress) -> ImageSet:
    """The encoder's close-ups of the images, if it takes any and they are not cut yet."""
    if encoder.close_up is None or images.whole:
        return images
    return cut_outs(encoder, [encoder.close_up], images, machine, progress)[0]


def cut_outs(
    encoder: Encoder, close_ups: Sequence[CloseUp], images: ImageSet, machine: Machine, progress: Progress
) -> list[ImageSet]:
    """The images under each of the close-ups. They have one layout, so one pass serves all."""
    caches = [patch_cache(encoder, each.fingerprint(), machine, progress) for each in close_ups]
    corners = torch.full((len(close_ups), len(images), 2), torch.nan)
    for own, cache in zip(corners, caches, strict=True):
        for rows, found in cache.read(images.keys) if cache else ():
            own[rows] = torch.from_numpy(found)

    missing = np.flatnonzero(corners.isnan().any(dim=2).any(dim=0).numpy())
    if len(missing):
        extractor = PatchExtractor.of(encoder, close_ups[0].layout, machine, progress)
        saved = 0
        for batch in extractor.batches(images, missing, "Finding close-ups"):
            for own, close_up in zip(corners, close_ups, strict=True):
                own[missing[batch.rows]] = close_up.corners(close_up.maps(batch.patches))
            new = missing[saved : batch.rows.stop]
            if len(new) >= _IMAGES_PER_SHARD or batch.rows.stop >= len(missing):
                saved += len(new)
                for own, cache in zip(corners, caches, strict=True):
                    if cache:
                        cache.write(images.keys[new], own[new].numpy())
    return [Windows(images, *each, encoder.spec.size).as_images() for each in zip(close_ups, corners, strict=True)]


def patch_cache(encoder: Encoder, name: str, machine: Machine, progress: Progress) -> EmbeddingCache | None:
    if not encoder.cacheable:
        return None
    return EmbeddingCache.of(encoder, machine.runtime, progress).of_changed_images(f"patches {name}")


def may_hold_small_things(encoder: Encoder, images: ImageSet) -> bool:
    """Whether the whole image loses detail that a close-up would keep. It costs nothing to ask."""
    shapes = images.native_shapes
    aspects = np.log(shapes[:, 0] / shapes[:, 1])
    alike = np.mean(np.abs(aspects - np.median(aspects)) < math.log(_SAME_ASPECT))
    large = np.median(shapes.max(axis=1)) >= _LARGE * max(encoder.spec.size, _USUAL_SIZE)
    can_search = encoder.num_layers > 0 and encoder.spec.frame == "whole" and len(images) >= FEWEST_IMAGES
    return bool(can_search and large and alike >= _ALIKE_SHARE)


def search_close_ups(
    encoder: Encoder, catalog: Catalog, conversion: Conversion, machine: Machine, progress: Progress
) -> list[CloseUp]:
    """That of an object if these images have one, and then that of a fault."""
    layout = choose_layout(encoder, catalog, for_close_ups=True)
    patches = _sample_patches(PatchExtractor.of(encoder, layout, machine, progress), catalog, conversion)
    distances = fit_distances(patches, np.arange(len(patches)), _CENTRES)
    patch_side = layout.shape[0] / patches.shape[1]
    window = _window(max(_FAULT_WINDOW * layout.zoom, _SMALLEST_WINDOW * patch_side), layout)
    fault = CloseUp(CloseUpInfo(finds="fault", layout=layout, window=window), dict(distances.state_dict()))

    found = find_object(patches, distances.whitening, distances.centres)
    if found is None:
        return [fault]
    direction, area = found
    window = _window(max(_WINDOW_PER_SIDE * math.sqrt(area), _SMALLEST_WINDOW) * patch_side, layout)
    thing = CloseUp(CloseUpInfo(finds="object", layout=layout, window=window), {"direction": direction})
    info = thing.info.model_copy(update={"stands_out": _stands_out(thing, patches)})
    return [replace(thing, info=info), fault]


def _stands_out(close_up: CloseUp, patches: Tensor) -> bool:
    """A leaf's stalk is also once in every image. But it keeps to a few places, and the leaf stands out too."""
    window = close_up.info.window
    shape = torch.tensor(close_up.layout.shape)
    corners = close_up.corners(close_up.maps(patches))
    room = shape - window
    roams = (corners.std(dim=0) >= _LEAST_ROAMING * room) | (room < window / 2)

    median = patches.flatten(1, 2).median(dim=1).values[:, None, None]
    oddest = close_up.corners(blurred((patches - median).square().sum(dim=3)))
    in_window = (oddest - corners).abs().amax(dim=1) < window / 2

    is_small = window**2 <= _LARGEST_SHARE * shape.prod()
    return bool(is_small and roams.all() and in_window.double().mean() >= _LEAST_STANDING_OUT)


def find_object(patches: Tensor, whitening: Tensor, starts: Tensor) -> tuple[Tensor, float] | None:
    """The direction [feature] that has one clear peak in most images, and the patches that the thing there covers.

    Each of the `starts` [start, feature] is moved in turn to the mean of the patches at its peaks. An image is searched
    with the mean of the others, or any patch would find itself again.
    """
    grid = patches.shape[1:3]
    places = patch_places(*grid)
    # What is always in the same place, such as a corner, is no object.
    points = (patches - patches.mean(dim=0)).flatten(1, 2) @ whitening
    directions = starts.expand(len(patches), -1, -1)
    for _ in range(_REFINING_STEPS):
        sharp = normalize(directions, dim=2) @ points.mT  # [image, start, patch]
        heat = blurred(sharp.unflatten(2, grid)).flatten(2)
        peaks, hottest = heat.max(dim=2, keepdim=True)
        near = torch.cdist(places[hottest[..., 0]], places) <= _REACH * min(grid)
        weights = (heat - _CORE_SHARE * peaks).clamp(min=0) * near
        cores = normalize(weights, p=1, dim=2) @ points
        directions = cores.sum(dim=0) - cores

    second_peaks = heat.masked_fill(near, 0).amax(dim=2, keepdim=True)
    best = int((peaks - second_peaks).median(dim=0).values.argmax())
    if ((second_peaks + _TINY) / peaks.clamp(min=_TINY))[:, best].median() > _MOST_SECOND_PEAK:
        return None
    own = sharp[:, best] * near[:, best]
    areas = (own > _BODY_SHARE * own.amax(dim=1, keepdim=True)).sum(dim=1)
    return whitening @ normalize(cores[:, best].mean(dim=0), dim=0), float(areas.median())


def _window(side: float, layout: Layout) -> int:
    return min(round(side), *layout.shape)


def _sample_patches(extractor: PatchExtractor, catalog: Catalog, conversion: Conversion) -> Tensor:
    """[image, rows, columns, feature]. They are cached at half precision, and so always used at it."""
    layout, progress = extractor.layout, extractor.progress
    rows = evenly_spaced(np.arange(len(catalog.ids)), _MOST_IMAGES)
    some = replace(catalog.subset(rows.tolist()), notices=[])
    images = load_images(some, layout.stored_side, Progress(quiet=True), like=conversion)
    count = max(FEWEST_IMAGES, int(_MOST_PATCHES / extractor.patch_count()))
    indices = evenly_spaced(np.arange(len(images)), count)

    cache = patch_cache(extractor.encoder, layout.model_dump_json(), extractor.machine, progress)
    found: dict[int, np.ndarray] = {}
    for places, cached in cache.read(images.keys[indices]) if cache else ():
        found |= dict(zip(indices[places], cached, strict=True))
    missing = np.setdiff1d(indices, list(found))
    if len(missing):
        new = np.concatenate([each.patches.half() for each in extractor.batches(images, missing, "Looking closely")])
        found |= dict(zip(missing, new, strict=True))
        if cache:
            cache.write(images.keys[missing], new)
    return torch.from_numpy(np.stack([found[index] for index in indices])).float()
