"""Embeddings of a data set's images, clean or changed. The clean ones are made once, for all probes to share."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from augwise import distributed
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import Early, conversion_from_sample, load_images
from augwise.device import Machine
from augwise.embeddings import chunks
from augwise.embeddings.cache import EmbeddingCache
from augwise.embeddings.close_ups import as_framed, keys_under
from augwise.embeddings.extraction import Extractor, Network, Views, shared_batches
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.models.framing import ONE_SQUARE, Framing
from augwise.models.spec import EncoderSpec
from augwise.progress import Advance, Progress, unseen
from augwise.storage.scratch import cache_limit
from augwise.views.custom import CustomOp
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy, native_side, stylised_source

_SECONDS_PER_SHARD = 15.0  # of the cache: the work that a kill may cost

Batches = Generator[Tensor, None, None]


def images_for(
    spec: EncoderSpec, catalog: Catalog, progress: Progress, embedding: bool = True, early: Early | None = None
) -> ImageSet:
    """Decoded as the images were that the encoder was fitted on."""
    return load_images(catalog, spec.stored_side, progress, like=spec.conversion, embedding=embedding, early=early)


def embedding_early(encoder: Encoder, machine: Machine) -> Early | None:
    """An accelerator embeds into the cache while the cores decode. On a CPU the two would only take turns."""
    if not (machine.accelerated and encoder.cacheable and cache_limit() > 0) or encoder.close_up:
        return None
    embedder = None

    def embed(images: ImageSet) -> None:
        nonlocal embedder
        embedder = embedder or Embedder.of(encoder, images, machine, Progress(quiet=True))
        replace(embedder, images=images).features_of(np.arange(len(images)))

    return embed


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
            progress.notice("machine", machine.notice)
        network = copy.deepcopy(encoder).eval()
        machine.place(network)
        cache = None
        if cached and encoder.cacheable:
            cache = EmbeddingCache.of(encoder, machine.runtime, progress)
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
    def seen(self) -> ImageSet:
        """What the network is shown: the images, or their close-ups."""
        if not isinstance(self.network, Encoder):
            return self.images
        return as_framed(self.network, self.images, self.machine, self.progress)

    @property
    def typical_side(self) -> float:
        """The longer one of what is `seen`, in the pixels that it has before it is resized."""
        if isinstance(self.network, Encoder) and self.network.close_up:
            return self.network.close_up.info.window
        return float(np.median(self.images.shapes.max(axis=1))) / max(self.framing.squares)

    def views(self, indices: np.ndarray) -> Tensor:
        """[image, channel, height, width]: the network's clean input, on its device."""
        return self._views(indices).render(self.machine.device)

    def boxes(self, indices: np.ndarray) -> np.ndarray:
        """[image, (top, left, height, width)] of what the network is shown, as shares of the whole image."""
        if self.seen.whole and (parts := self.seen.parts):
            return np.array([part.box for index in indices if (part := parts[index])])
        shapes = self.images.shapes[indices]
        boxes = self.framing.boxes(shapes)[:, 0]
        return np.stack([boxes[name] for name in ("top", "left", "height", "width")], axis=1) / np.tile(shapes, 2)

    @cached_property
    def keys(self) -> np.ndarray:
        """[image]: those of `seen`, in the cache."""
        return keys_under(self.network.close_up if isinstance(self.network, Encoder) else None, self.images)

    @cached_property
    def few_label_basis(self) -> Tensor | None:
        """[feature, feature]: the backbone's `few_label_basis`."""
        return self.network.few_label_basis if isinstance(self.network, Encoder) else None

    @cached_property
    def features(self) -> Tensor:
        """[image, feature] of every image, unchanged."""
        return self.features_of(np.arange(len(self.images)))

    def features_of(self, indices: np.ndarray) -> Tensor:
        """[image, feature], through the cache."""
        return self._through(self._cache, indices, self._batches, "Embedding")

    def changed(self, indices: np.ndarray, name: str, change: Callable[[Tensor], Tensor]) -> Tensor:
        """[image, feature] after a change to each image that involves no chance. It is cached under its `name`."""
        cache = self._cache and self._cache.of_changed_images(name)
        return self._through(cache, indices, partial(self._batches, change=change), "Embedding changed images")

    def measured(self, indices: np.ndarray | None, name: str, measure: Network, label: str) -> Tensor:
        """[image, column]: what `measure` makes of the clean views, in place of the network. It is cached by `name`.

        Several threads call it at once. `label` is that of the progress bar.
        """
        indices = np.arange(len(self.images)) if indices is None else indices
        cache = self._cache and self._cache.of_changed_images(f"measured {name}")
        extractor = Extractor(measure, self.machine, stateless=True)
        return self._through(cache, indices, lambda part: extractor.batches(self._views(part)), label)

    def augmented(self, indices: np.ndarray, policy: Policy, views: int, seed: int = 0) -> Tensor:
        """[image, view, feature], through the cache. An image's views depend on its pixels, and not on its place."""

        def batches(part: np.ndarray) -> Batches:
            return self._batches(part, self._plan_by_content(part, policy, views, seed))

        # The text of such a policy does not say all that it does.
        open_ended = stylised_source(policy) or any(isinstance(op, CustomOp) for op in policy.ops)
        cache = None if open_ended else self._cache and self._cache.of_changed_images(f"{policy} {views} {seed}")
        return self._through(cache, indices, batches, "Embedding changed images", views)

    def remember(self, features: Tensor) -> None:
        """Cache every image's features, which were found in another way."""
        if self._cache:
            new = np.ones(len(features), bool)
            for known, _ in self._cache.read(self.keys):
                new[known] = False
            if new.any():
                self._cache.write(self.keys[new], features[new].numpy())

    @property
    def _cache(self) -> EmbeddingCache | None:
        return self.cache if self._cached_for == (self.network, self.size, self.framing) else None

    def _through(
        self,
        cache: EmbeddingCache | None,
        indices: np.ndarray,
        batches_of: Callable[[np.ndarray], Batches],
        label: str,
        views: int = 1,
    ) -> Tensor:
        """A row for each of the images: from the cache, or else from `batches_of` and into the cache."""
        keys = self.keys[indices]
        features = torch.empty(0)
        done = np.zeros(len(indices), bool)

        def keep(rows: np.ndarray, embeddings: Tensor) -> None:
            nonlocal features
            if not len(features):
                features = chunks.empty(len(indices), *embeddings.shape[1:])
            features.numpy()[rows] = embeddings.numpy()  # torch would wake threads that then spin on busy cores
            done[rows] = True

        if cache:
            for rows, embeddings in cache.read(keys):
                keep(rows, torch.from_numpy(embeddings))
        missing = np.flatnonzero(~done)
        if not len(missing):
            return features
        made = 0  # of the missing images
        saved = 0
        last_saved = time.monotonic()

        def save() -> None:
            nonlocal saved, last_saved
            rows = missing[saved:made]
            saved, last_saved = made, time.monotonic()
            if cache and len(rows):
                cache.write(keys[rows], features.numpy()[rows])

        batches = batches_of(indices[missing])
        with self.progress.task(label, len(missing) * views) as advance:
            try:
                for batch in batches:
                    _require_finite(batch)
                    keep(missing[made : made + len(batch)], batch)
                    made += len(batch)
                    if made - saved >= chunks.ROWS or time.monotonic() - last_saved > _SECONDS_PER_SHARD:
                        save()
                    advance(len(batch) * views)
            finally:
                save()  # so Ctrl-C or a lost process costs only the batches that were under way
                batches.close()
        return features

    def _plan_by_content(self, indices: np.ndarray, policy: Policy, views: int, seed: int) -> Plan:
        shapes = self._planned_shapes(indices)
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
        return _joined(self._batches(indices, change=change), len(indices), advance)

    def plan(self, indices: np.ndarray, policy: Policy, views: int = 1, seed: int = 0) -> Plan:
        """A view that the policy does not crop is framed as the clean image is."""
        shapes = self._planned_shapes(indices)
        return self.framing.applied_to(policy.sample(Draw(seed, 0, shapes), views), shapes)

    def _planned_shapes(self, indices: np.ndarray) -> np.ndarray:
        """A strip's plan is that of each of its squares."""
        shapes = self.seen.shapes[indices]
        return shapes if self.framing.squares == ONE_SQUARE else np.full_like(shapes, self.size)

    def planned(self, indices: np.ndarray, plan: Plan, advance: Advance = unseen) -> Tensor:
        """[image, view, feature]"""
        return _joined(self._batches(indices, plan), len(indices), advance, plan.shape[1])

    def _views(self, indices: np.ndarray, plan: Plan | None = None, change: Network | None = None) -> Views:
        return Views(self.seen.batch, indices, self.size, self.framing, plan, change)

    def _batches(self, indices: np.ndarray, plan: Plan | None = None, change: Network | None = None) -> Batches:
        views = self._views(indices, plan, change)
        extractor = self._extractor
        # A change may be any function, so it cannot be sent.
        if distributed.helpers() and change is None and extractor.stateless:
            assert isinstance(self.network, Encoder)
            return shared_batches(extractor, self.network, views)
        return extractor.batches(views)

    @cached_property
    def _extractor(self) -> Extractor:
        """A module of the user's own is run as it was given: in one thread of this process, and in float32."""
        network = self.network
        if not (isinstance(network, Encoder) and network.cacheable):
            return Extractor(network, self.machine, stateless=False)
        network.get_submodule("backbone")  # a deferred one is built before any threads share it
        if precision := self.machine.embedding_precision:
            return Extractor(network, self.machine, True, precision)
        return Extractor(network, self.machine, True).in_half_if_harmless(self._views(np.arange(len(self.images))))


def _joined(batches: Batches, count: int, advance: Advance, views: int = 1) -> Tensor:
    features = torch.empty(0)
    first = 0
    with closing(batches):
        for batch in batches:
            if not first:
                features = chunks.empty(count, *batch.shape[1:])
            features.numpy()[first : first + len(batch)] = batch.numpy()
            first += len(batch)
            advance(len(batch) * views)
    return features


def _require_finite(embeddings: Tensor) -> None:
    if not np.isfinite(embeddings.numpy()).all():
        raise AugwiseError("The encoder gives embeddings that are not finite. Train it again with a lower --lr.")
