"""A data set's close-ups as a data set of their own, which is embedded, changed and trained on like any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from augwise.models.framing import render_whole
from augwise.progress import Progress

_WHITE = 2**16 - 1  # 8 bits would round them away from those that an exported file cuts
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
        """[image, (top, left, height, width)], as shares of the whole image."""
        shape = np.array(self.close_up.layout.shape)
        corners = self.corners.numpy() / shape
        return np.hstack([corners, np.broadcast_to(self.close_up.info.window / shape, corners.shape)])

    def select(self, indices: np.ndarray) -> Pixels:
        views = np.empty((len(indices), self.size, self.size, self.channels), np.uint16)
        for row, index in enumerate(np.asarray(indices)[:, None]):
            image = render_whole(self.whole.batch(index), self.close_up.layout.shape)
            view = self.close_up.cut(image, self.corners[index], self.size)[0]
            views[row] = (view.permute(1, 2, 0) * _WHITE).round().numpy()
        return Pixels.from_array(views)


def windows_of(images: ImageSet) -> Windows | None:
    """If the images are close-ups."""
    return images._store if isinstance(images._store, Windows) else None


def keys_under(close_up: CloseUp | None, images: ImageSet) -> np.ndarray:
    """The `keys` of the images' close-ups, which are known without a search."""
    if close_up is None or windows_of(images):
        return images.keys
    return images.keys ^ np.uint64(int(close_up.fingerprint(), 16))


def as_framed(encoder: Encoder, images: ImageSet, machine: Machine, progress: Progress) -> ImageSet:
    """The encoder's close-ups of the images, if it takes any and they are not cut yet."""
    if encoder.close_up is None or windows_of(images):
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
    return [_as_images(Windows(images, *each, encoder.spec.size)) for each in zip(close_ups, corners, strict=True)]


def patch_cache(encoder: Encoder, name: str, machine: Machine, progress: Progress) -> EmbeddingCache | None:
    if not encoder.family.cacheable(encoder.backbone):
        return None
    return EmbeddingCache.of(encoder, machine.runtime, progress).of_changed_images(f"patches {name}")


def _as_images(windows: Windows) -> ImageSet:
    whole, close_up = windows.whole, windows.close_up
    sides = np.rint(whole.native_shapes * close_up.info.window / close_up.layout.shape).astype(np.int64)
    return replace(whole, native_shapes=sides, keys=keys_under(close_up, whole), _store=windows)
