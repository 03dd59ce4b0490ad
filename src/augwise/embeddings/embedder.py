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
from augwise.data.loading import conversion_from_sample, load_images
from augwise.device import Machine
from augwise.embeddings import chunks
from augwise.embeddings.cache import EmbeddingCache
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.models.framing import Framing
from augwise.models.spec import EncoderSpec
from augwise.progress import Advance, Progress, unseen
from augwise.views.custom import CustomOp
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy, native_side, stylised_source
from augwise.views.render import render

# Small images go in larger batches, to spread the cost of each call.
_PIXELS_PER_BATCH = 256 * 32 * 32
_FEWEST_PER_BATCH = 8
# An accelerator needs this many times more to be kept busy.
_ACCELERATED_BATCHES = 8
_MOST_PIXELS_PER_BATCH = 128 * 224 * 224
# Each shard is cached as it comes, so a command that is stopped loses little.
_PIXELS_PER_SHARD = 256 * 224 * 224
_FEWEST_PER_SHARD = 64
WHOLE_IMAGE_REMEDY = "Give a lower --size, or --device cpu (a run continues with --resume)."

Network = Callable[[Tensor], Tensor]


def images_for(spec: EncoderSpec, catalog: Catalog, progress: Progress, embedding: bool = True) -> ImageSet:
    """Decoded as the images were that the encoder was fitted on."""
    return load_images(catalog, spec.stored_side, progress, like=spec.conversion, embedding=embedding)


def settled_spec(spec: EncoderSpec, catalog: Catalog) -> EncoderSpec:
    """Under it `images_for` gives any part of the catalogue the pixels that it gives the whole."""
    conversion = conversion_from_sample(catalog, spec.stored_side, spec.conversion)
    return spec.model_copy(update={"value_range": conversion.value_range, "reading": conversion.reading})


@dataclass(frozen=True)
class Embedder:
    """`dataclasses.replace(embedder, images=...)` embeds other images with the same network and cache."""

    network: Network
    images: ImageSet
    size: int
    framing: Framing
    machine: Machine
    progress: Progress
    cache: EmbeddingCache | None = None
    # A copy of the embedder with another network, size or framing must leave the cache alone.
    _cached_for: tuple[Network, int, Framing] | None = None

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        images: ImageSet,
        machine: Machine,
        progress: Progress,
        cached: bool = True,
    ) -> Embedder:
        """It works on a copy, so that no probe can change the encoder."""
        if machine.notice:
            progress.notice(machine.notice)
        network = copy.deepcopy(encoder).eval()
        machine.place(network)
        cache = None
        if cached and encoder.family.cacheable(encoder.backbone) and distributed.size() == 1:
            cache = EmbeddingCache.of(encoder, f"torch on {machine.device.type}", progress)
        size = encoder.spec.size
        framing = encoder.spec.framing
        return cls(network, images, size, framing, machine, progress, cache, (network, size, framing))

    def at_scale_of(self, policy: Policy) -> Embedder:
        """Under native crops the encoder knows the files' own scale, so a clean image is its central crop."""
        if (side := native_side(policy)) is None:
            return self
        fraction = min(1.0, side / float(np.median(self.images.shapes.min(axis=1))))
        return replace(self, size=side, framing=Framing(fraction))

    @cached_property
    def few_label_basis(self) -> Tensor | None:
        """[feature, feature]: the backbone's `few_label_basis`."""
        return self.network.family.few_label_basis(self.network.backbone) if isinstance(self.network, Encoder) else None

    @cached_property
    def features(self) -> Tensor:
        """[image, feature] of every image, unchanged. Every process of a job must ask: each embeds a share."""
        return self.features_of(np.arange(len(self.images)))

    def features_of(self, indices: np.ndarray) -> Tensor:
        """[image, feature], through the cache."""
        return self._through(self._cache, indices, self.clean, "Embedding")

    def changed(self, indices: np.ndarray, name: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        """[image, feature] after a change to each image that involves no chance. It is cached under its `name`."""

        def embed(part: np.ndarray, advance: Advance) -> Tensor:
            return self.clean(part, advance, change)

        cache = self._cache and self._cache.of_changed_images(name)
        return self._through(cache, indices, embed, "Embedding changed images")

    def measured(self, indices: np.ndarray | None, name: str, measure: Network) -> Tensor:
        """[image, column]: what `measure` makes of the clean views, in place of the network. It is cached by `name`."""
        indices = np.arange(len(self.images)) if indices is None else indices
        cache = self._cache and self._cache.of_changed_images(f"measured {name}")
        return self._through(cache, indices, replace(self, network=measure).clean, "Measuring pixels")

    def augmented(self, indices: np.ndarray, policy: Policy, views: int, seed: int = 0) -> Tensor:
        """[image, view, feature], through the cache. An image's views depend on its pixels, and not on its place."""

        def embed(part: np.ndarray, advance: Advance) -> Tensor:
            return self.planned(part, self._plan_by_content(part, policy, views, seed), advance)

        # The text of such a policy does not say all that it does.
        open_ended = stylised_source(policy) or any(isinstance(op, CustomOp) for op in policy.ops)
        cache = None if open_ended else self._cache and self._cache.of_changed_images(f"{policy} {views} {seed}")
        return self._through(cache, indices, embed, "Embedding changed images", views)

    def remember(self, features: Tensor) -> None:
        """Cache every image's features, which were found in another way."""
        if self._cache:
            new = np.ones(len(features), bool)
            for known, _ in self._cache.read(self.images.keys):
                new[known] = False
            if new.any():
                self._cache.write(self.images.keys[new], features[new].numpy())

    @property
    def _cache(self) -> EmbeddingCache | None:
        return self.cache if self._cached_for == (self.network, self.size, self.framing) else None

    def _through(
        self,
        cache: EmbeddingCache | None,
        indices: np.ndarray,
        embed: Callable[[np.ndarray, Advance], Tensor],
        label: str,
        views: int = 1,
    ) -> Tensor:
        """A row for each of the images: from the cache, or else from `embed` and into the cache."""
        keys = self.images.keys[indices]
        features = torch.empty(0)
        done = np.zeros(len(indices), bool)

        def keep(rows: np.ndarray, embeddings: Tensor) -> None:
            nonlocal features
            if not len(features):
                features = chunks.empty(len(indices), *embeddings.shape[1:])
            features[rows] = embeddings
            done[rows] = True

        if cache:
            for rows, embeddings in cache.read(keys):
                keep(rows, torch.from_numpy(embeddings))
        missing = np.flatnonzero(~done)
        if not len(missing):
            return features
        per_shard = int(np.clip(_PIXELS_PER_SHARD // (views * self.size**2), _FEWEST_PER_SHARD, chunks.ROWS))
        with self.progress.task(label, len(missing) * views) as advance:
            for rows in np.array_split(missing, max(1, len(missing) // per_shard)):
                embedded = self._by_all_processes(indices[rows], embed, advance)
                if cache:
                    cache.write(keys[rows], embedded.numpy())
                keep(rows, embedded)
        return features

    @staticmethod
    def _by_all_processes(
        indices: np.ndarray, embed: Callable[[np.ndarray, Advance], Tensor], advance: Advance
    ) -> Tensor:
        def advance_for_all(amount: int = 1, status: str = "") -> None:
            advance(amount * distributed.size())

        own = embed(indices[distributed.share(len(indices))], advance_for_all)
        gathered = distributed.all_gather(own)
        if not gathered.isfinite().all():
            raise AugwiseError("The encoder gives embeddings that are not finite. Train it again with a lower --lr.")
        return gathered

    def _plan_by_content(self, indices: np.ndarray, policy: Policy, views: int, seed: int) -> Plan:
        shapes = self.images.shapes[indices]
        digests = self.images.digests[indices].tolist()
        plans = [
            policy.sample(Draw(seed, digest, shape[None]), views) for digest, shape in zip(digests, shapes, strict=True)
        ]
        columns = {op: np.concatenate([plan.columns[op] for plan in plans]) for op in plans[0].columns}
        return self.framing.applied_to(Plan(columns), shapes)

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
        at_once = max(_FEWEST_PER_BATCH, _PIXELS_PER_BATCH // self.size**2)
        if self.machine.accelerated:
            at_once *= _ACCELERATED_BATCHES
        at_once = min(at_once, _MOST_PIXELS_PER_BATCH // self.size**2)
        step = max(1, at_once // per_image)
        features = torch.empty(0)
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
