"""A data set's close-ups as a data set of their own, which is embedded, changed and trained on like any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.data.pixels import Pixels
from augwise.device import Machine
from augwise.embeddings.cache import EmbeddingCache
from augwise.embeddings.patches import PatchExtractor
from augwise.models.close_up import CloseUp
from augwise.models.encoder import Encoder
from augwise.models.framing import as_pixels, render_whole
from augwise.progress import Progress

_IMAGES_PER_SHARD = 64  # a command that is stopped loses no more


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

    @property
    def boxes(self) -> np.ndarray:
        return np.array([part.box for part in self.as_images().parts or () if part])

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


def windows_of(images: ImageSet) -> Windows | None:
    """If the images are close-ups."""
    return images._store if isinstance(images._store, Windows) else None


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
