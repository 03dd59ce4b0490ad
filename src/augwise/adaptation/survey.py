"""Stages 0 and 1: without labels, whether the encoder sees close-ups, and how the model takes to these images."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate, normalize

from augwise.adaptation.job import Job
from augwise.adaptation.pretrained import at_size, on_bands
from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.embeddings.close_ups import may_hold_small_things, search_close_ups
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.models.close_up import CloseUp
from augwise.models.spec import CLOSE_UP

SURVEYED_IMAGES = 200  # the report looks at these too
SMALL_SIZE = 112  # a transformer then takes a quarter of the time that it takes at 224 px
_MOST_DETAIL_LOSS = 0.05  # above this, the small size loses something
_CHANGED_IMAGES = 64  # enough for a mean change
_LEAST_SHRINKING = 1.2  # images that are shrunk by less than this lose nothing worth measuring
_TURNS: dict[str, Callable[[Tensor], Tensor]] = {
    "flip": partial(torch.flip, dims=(3,)),
    "vflip": partial(torch.flip, dims=(2,)),
    "rotate": partial(torch.rot90, dims=(2, 3)),
}


def choose_close_up(job: Job) -> CloseUp | None:
    """Unasked, only that of a small object that stands out in every image. Labels must vouch for any other."""
    options = job.options
    asked = options.frame == CLOSE_UP
    if not asked and (options.frame is not None or options.student):
        return None
    rows = job.training_rows[:SURVEYED_IMAGES]
    images = job.load(rows, job.model.spec.stored_side)
    model = on_bands(job.model, images, job.bands)
    if not asked and not may_hold_small_things(model, images):
        return None
    sample = job.catalog.subset(np.sort(rows).tolist())
    likeliest = search_close_ups(model, sample, job.conversion, job.machine, job.progress)[0]
    return likeliest if asked or likeliest.info.stands_out else None


class Survey(BaseModel):
    channels: int
    gray: bool
    spread: float  # see `spread`
    detail_loss: float  # how far the embedding moves when an image is shrunk to the small size: 0 if not at all
    asymmetry: dict[str, float]  # by op, see `asymmetry`

    @property
    def has_fine_detail(self) -> bool:
        return self.detail_loss > _MOST_DETAIL_LOSS


def survey(job: Job) -> Survey:
    images = job.load(job.training_rows[:SURVEYED_IMAGES], job.model.spec.stored_side)
    if len(images) < 2:
        raise InputError(f"{job.catalog.name} has fewer than two images to learn from. Add more of them.")
    some = evenly_spaced(np.arange(len(images)), _CHANGED_IMAGES)
    frozen = job.embedder(on_bands(job.model, images, job.bands), images)
    small_model = at_size(job.model, min(SMALL_SIZE, job.model.spec.size)) or job.model
    small = job.embedder(on_bands(small_model, images, job.bands), images)
    upright = small.features_of(some)
    return Survey(
        channels=images.channels,
        gray=_is_gray(images, some),
        spread=spread(frozen.features),
        detail_loss=_detail_loss(frozen, some),
        asymmetry={op: asymmetry(upright, small.changed(some, op, turn)) for op, turn in _TURNS.items()},
    )


def spread(embeddings: Tensor) -> float:
    """The share of a unit embedding that differs between the images.

    A pretrained model spreads out images like those it learnt from (0.86 for DINOv2 on flowers), and crowds
    unfamiliar ones together (0.07 on blood cells). So it says how far the model's own embedding can be trusted.
    """
    return 1 - float(normalize(embeddings).mean(dim=0).square().sum())


def asymmetry(upright: Tensor, turned: Tensor) -> float:
    """How far turning moves the images as a whole, as a share of how far it moves each of them.

    It is near 0 if the turned images might as well be others from the same folder, as with cells on a slide.
    """
    moves = turned - upright
    each = moves.square().sum(dim=1).mean()
    by_chance = moves.var(dim=0).sum() / len(moves)
    together = moves.mean(dim=0).square().sum() - by_chance
    return float(together.clamp(min=0) / each.clamp(min=1e-12))


def _detail_loss(frozen: Embedder, some: np.ndarray) -> float:
    largest_useful = min(frozen.size, np.median(frozen.images.native_shapes.max(axis=1)))
    if largest_useful < _LEAST_SHRINKING * SMALL_SIZE:
        return 0.0

    def without_detail(views: Tensor) -> Tensor:
        shrunk = interpolate(views, SMALL_SIZE, mode="bicubic", antialias=True)
        return interpolate(shrunk, frozen.size, mode="bicubic").clamp(0, 1)

    sharp = frozen.features[some]
    soft = frozen.changed(some, f"shrunk to {SMALL_SIZE} px", without_detail)
    return 1 - float(cosine_similarity(sharp - sharp.mean(dim=0), soft - soft.mean(dim=0)).mean())


def _is_gray(images: ImageSet, some: np.ndarray) -> bool:
    """Gray pictures are often saved with three equal channels."""
    pixels = images.batch(some)
    return all((pixels.image(index) == pixels.image(index)[..., :1]).all() for index in range(len(some)))
