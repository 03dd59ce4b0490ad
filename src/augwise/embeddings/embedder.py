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
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings import chunks
from augwise.errors import AugwiseError
from augwise.models.encoder import Encoder
from augwise.models.tiny import Decorrelation
from augwise.progress import Advance, Progress, unseen
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy, native_side
from augwise.views.render import render, render_clean

_PIXELS_PER_BATCH, _MOST_PIXELS_PER_BATCH = 256 * 32 * 32, 128 * 224 * 224
WHOLE_IMAGE_REMEDY = "Give a lower --size, or --device cpu (a run continues with --resume)."


@dataclass(frozen=True)
class Embedder:
    network: Callable[[Tensor], Tensor]
    images: ImageSet
    size: int
    crop_fraction: float
    machine: Machine
    progress: Progress

    @classmethod
    def of(cls, encoder: Encoder, images: ImageSet, machine: Machine, progress: Progress) -> Embedder:
        """It works on a copy, so that no probe can change the encoder."""
        encoder = copy.deepcopy(encoder).eval()
        machine.place(encoder)
        return cls(encoder, images, encoder.spec.size, encoder.spec.crop_fraction, machine, progress)

    def at_scale_of(self, policy: Policy) -> Embedder:
        """Under native crops the encoder knows the files' own scale, so a clean image is its central crop."""
        if (side := native_side(policy)) is None:
            return self
        return replace(self, size=side, crop_fraction=min(1.0, side / float(np.median(self.images.shapes.min(axis=1)))))

    @cached_property
    def recorrelation(self) -> Tensor | None:
        """[feature, feature]: it undoes the fixed last layer of `tiny`."""
        layers = self.network.modules() if isinstance(self.network, Encoder) else ()
        inverses = [layer.matrix.cpu().inverse() for layer in layers if isinstance(layer, Decorrelation)]
        return torch.block_diag(*inverses) if inverses else None

    @cached_property
    def features(self) -> Tensor:
        """[image, feature] of every image, unchanged. Every process of a job must ask: each embeds a share."""
        count, features = len(self.images), torch.empty(0)
        with self.progress.task("Embedding", count) as advance:
            for part in np.array_split(np.arange(count), max(1, count // chunks.ROWS)):
                own = self.clean(
                    part[distributed.share(len(part))], lambda n=1, status="": advance(n * distributed.size())
                )
                if not (gathered := distributed.all_gather(own)).isfinite().all():
                    raise AugwiseError(
                        "The encoder gives embeddings that are not finite. Train it again with a lower --lr."
                    )
                if not len(features):
                    features = chunks.empty(count, gathered.shape[1])
                features[part[0] : part[-1] + 1] = gathered
        return features

    def clean(
        self, indices: np.ndarray, advance: Advance = unseen, change: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """[image, feature], after `change` to the batch of unaugmented views if there is one."""

        def views(part: slice) -> Tensor:
            batch = render_clean(self.images.batch(indices[part]), self.size, self.crop_fraction, self.machine.device)
            return (change(batch) if change else batch)[:, None]

        return self._embed(len(indices), 1, views, advance)[:, 0]

    def plan(self, indices: np.ndarray, policy: Policy, views: int = 1, seed: int = 0) -> Plan:
        """A view that the policy does not crop is framed as the clean image is."""
        shapes = self.images.shapes[indices]
        return policy.sample(Draw(seed, 0, shapes), views).framed(shapes, self.crop_fraction)

    def planned(self, indices: np.ndarray, plan: Plan, advance: Advance = unseen) -> Tensor:
        """[image, view, feature]"""

        def views(part: slice) -> Tensor:
            return render(self.images.batch(indices[part]), plan[part], self.size, self.machine.device)

        return self._embed(len(indices), plan.shape[1], views, advance)

    @torch.no_grad()
    def _embed(self, count: int, per_image: int, views: Callable[[slice], Tensor], advance: Advance) -> Tensor:
        """float32 on the CPU."""
        at_once = max(8, _PIXELS_PER_BATCH // self.size**2) * (1 if self.machine.device.type == "cpu" else 8)
        step, features = max(1, min(at_once, _MOST_PIXELS_PER_BATCH // self.size**2) // per_image), torch.empty(0)
        for first in range(0, count, step):
            with self.machine.explaining_memory(f"Images of {self.size} px", WHOLE_IMAGE_REMEDY):
                batch = views(slice(first, first + step))
                output = self.network(batch.flatten(0, 1)).unflatten(0, batch.shape[:2])
            if not first:
                features = chunks.empty(count, *output.shape[1:])
            features[first : first + step] = output
            advance(len(batch) * per_image)
        return features
