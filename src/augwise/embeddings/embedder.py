"""Embeddings of a data set's images, clean or changed. The clean ones are made once, for all probes to share."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise import distributed
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.embeddings import chunks
from augwise.embeddings.cache import EmbeddingCache
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.models.framing import Framing
from augwise.models.spec import EncoderSpec
from augwise.progress import Advance, Progress, unseen
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy, native_side
from augwise.views.render import render

_PIXELS_PER_BATCH, _MOST_PIXELS_PER_BATCH = 256 * 32 * 32, 128 * 224 * 224
_PIXELS_PER_SHARD, _FEWEST_PER_SHARD = 256 * 224 * 224, 64
WHOLE_IMAGE_REMEDY = "Give a lower --size, or --device cpu (a run continues with --resume)."


def images_for(spec: EncoderSpec, catalog: Catalog, progress: Progress, embedding: bool = True) -> ImageSet:
    """Decoded as the encoder's training images were."""
    return load_images(catalog, spec.stored_side, progress, spec.channels, spec.value_range, embedding)


@dataclass(frozen=True)
class Embedder:
    network: Callable[[Tensor], Tensor]
    images: ImageSet
    size: int
    framing: Framing
    machine: Machine
    progress: Progress
    cached: bool = False  # `features` are read from the disk, and kept there

    @classmethod
    def of(
        cls, encoder: Encoder, images: ImageSet, machine: Machine, progress: Progress, cached: bool = True
    ) -> Embedder:
        """It works on a copy, so that no probe can change the encoder."""
        if machine.notice:
            progress.notice(machine.notice)
        encoder = copy.deepcopy(encoder).eval()
        machine.place(encoder)
        cached = cached and encoder.family.cacheable(encoder.backbone) and distributed.size() == 1
        return cls(encoder, images, encoder.spec.size, encoder.spec.framing, machine, progress, cached)

    def at_scale_of(self, policy: Policy) -> Embedder:
        """Under native crops the encoder knows the files' own scale, so a clean image is its central crop."""
        if (side := native_side(policy)) is None:
            return self
        fraction = min(1.0, side / float(np.median(self.images.shapes.min(axis=1))))
        return replace(self, size=side, framing=Framing(fraction), cached=False)

    @cached_property
    def recorrelation(self) -> Tensor | None:
        """[feature, feature]: the backbone's `few_label_basis`."""
        return self.network.family.few_label_basis(self.network.backbone) if isinstance(self.network, Encoder) else None

    @cached_property
    def features(self) -> Tensor:
        """[image, feature] of every image, unchanged. Every process of a job must ask: each embeds a share."""
        return self.features_of(np.arange(len(self.images)))

    def features_of(self, indices: np.ndarray) -> Tensor:
        """[image, feature], through the cache. The indices must differ from each other."""
        rows, features = np.full(len(self.images), -1), torch.empty(0)
        rows[indices] = np.arange(len(indices))

        def keep(found: np.ndarray, embeddings: Tensor) -> None:
            nonlocal features
            if not len(features):
                features = chunks.empty(len(indices), embeddings.shape[1])
            features[rows[found]], rows[found] = embeddings, -1

        for found, embeddings in self._cache.read() if self._cache else ():
            keep(found[rows[found] >= 0], torch.from_numpy(embeddings[rows[found] >= 0]))
        missing = np.flatnonzero(rows >= 0)
        # Each part is cached as it comes, so a command that is stopped loses little.
        at_once = int(np.clip(_PIXELS_PER_SHARD // self.size**2, _FEWEST_PER_SHARD, chunks.ROWS))
        with self.progress.task("Embedding", len(missing)) as advance:
            for part in np.array_split(missing, max(1, len(missing) // at_once)) if len(missing) else ():
                own = self.clean(
                    part[distributed.share(len(part))], lambda n=1, status="": advance(n * distributed.size())
                )
                if not (gathered := distributed.all_gather(own)).isfinite().all():
                    raise AugwiseError(
                        "The encoder gives embeddings that are not finite. Train it again with a lower --lr."
                    )
                if self._cache:
                    self._cache.write(part, gathered.numpy())
                keep(part, gathered)
        return features

    def remember(self, features: Tensor) -> None:
        """Cache every image's features, which were found in another way."""
        if self._cache:
            known = np.concatenate([np.zeros(0, np.int64), *(found for found, _ in self._cache.read())])
            if len(new := np.setdiff1d(np.arange(len(features)), known)):
                self._cache.write(new, features[new].numpy())

    @cached_property
    def _cache(self) -> EmbeddingCache | None:
        if self.cached and isinstance(self.network, Encoder):
            return EmbeddingCache(self.network, self.images, self.progress)
        return None

    def clean(
        self, indices: np.ndarray, advance: Advance = unseen, change: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """[image, feature], after `change` to the batch of unaugmented views if there is one."""

        def views(part: slice) -> Tensor:
            batch = self.framing.render(self.images.batch(indices[part]), self.size, self.machine.device)
            return (change(batch) if change else batch)[:, None]

        return self._embed(len(indices), 1, views, advance)[:, 0]

    def plan(self, indices: np.ndarray, policy: Policy, views: int = 1, seed: int = 0) -> Plan:
        """A view that the policy does not crop is framed as the clean image is."""
        shapes = self.images.shapes[indices]
        return self.framing.applied_to(policy.sample(Draw(seed, 0, shapes), views), shapes)

    def planned(self, indices: np.ndarray, plan: Plan, advance: Advance = unseen) -> Tensor:
        """[image, view, feature]"""

        def views(part: slice) -> Tensor:
            return render(self.images.batch(indices[part]), plan[part], self.size, self.machine.device)

        return self._embed(len(indices), plan.shape[1], views, advance)

    @torch.no_grad()
    def _embed(self, count: int, per_image: int, views: Callable[[slice], Tensor], advance: Advance) -> Tensor:
        """float32 on the CPU."""
        at_once = max(8, _PIXELS_PER_BATCH // self.size**2) * (8 if self.machine.accelerated else 1)
        step, features = max(1, min(at_once, _MOST_PIXELS_PER_BATCH // self.size**2) // per_image), torch.empty(0)
        with self.machine.explaining_memory(f"Images of {self.size} px", WHOLE_IMAGE_REMEDY):
            batch = views(slice(0, step)) if count else features
            for first in range(0, count, step):
                with self.machine.inference():
                    output = self.network(batch.flatten(0, 1)).unflatten(0, batch.shape[:2])
                # The host gathers the next batch before it waits for a device to finish this one.
                if first + step < count:
                    batch = views(slice(first + step, first + 2 * step))
                if not first:
                    features = chunks.empty(count, *output.shape[1:])
                features[first : first + step] = output
                advance(len(output) * per_image)
        return features
