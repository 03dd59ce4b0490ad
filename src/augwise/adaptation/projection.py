"""Stage 4: project the features to the parts of the embedding, by linear maps that are fitted without labels.

This is contrastive learning in closed form. Its positive pairs are an image and its nearest neighbours, which mostly
share a class, and an image and its view. A direction is scaled down by as much as such pairs differ along it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.adaptation.job import Job
from augwise.adaptation.plan import AdaptationPlan
from augwise.adaptation.pretrained import with_inner_layers
from augwise.adaptation.survey import spread
from augwise.data.imageset import evenly_spaced
from augwise.data.neighbours import nearest_others
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.whitening import neighbour_whitening
from augwise.models.backbones.joined import Joined, Projection, join, joined_encoder
from augwise.models.encoder import Encoder
from augwise.numerics import leading_axes
from augwise.views.draw import Draw
from augwise.views.plan import squashed_plan
from augwise.views.policy import Policy

NEIGHBOURS = 5  # so few mostly share the image's class
_ROUNDS = 2  # the second finds better neighbours under the maps of the first
_LAYER_COMPONENTS = 256
_SPECIALIST_COMPONENTS = 128
_APPEARANCE_COMPONENTS = 16
_BROAD_SHARE = 0.01  # a component with more of the variance is damped, or it alone would choose the neighbours

# The lengths of the parts. That of the inner layers is 1.
_TRAINED_WEIGHT = 0.4
_COPY_WEIGHT = 1.0
_TINY_WEIGHT = 0.5
_APPEARANCE_WEIGHT = 0.25  # enough for labels to find, and too little for a change of light to mislead them
_SPREADS = (0.55, 0.85)  # between these, the frozen part's weight rises
_FROZEN_WEIGHTS = (0.3, 3.0)  # from the first of these to the second
_FEW_IMAGES = 80  # a projection of so few misses much, so the frozen part then weighs at least 1
_GRAY_FROZEN_WEIGHT = 1.0  # most of what a model loses is colour, so on gray images it is trusted more


def project(job: Job, plan: AdaptationPlan, model: Encoder, specialist: Encoder | None) -> Encoder:
    """The adapted encoder."""
    images = job.load(job.training_rows[: plan.projected_images], model.spec.stored_side)
    embedder = job.embedder(with_inner_layers(model, images, job.bands, specialist), images)
    features = embedder.features

    views = _views(embedder, plan, job.options.seed)

    width = features.shape[1] - (specialist.dim if specialist else 0)
    if plan.trained == "model":
        parts = {"trained": Projection(features[:, : model.dim].mean(dim=0), None, _TRAINED_WEIGHT)}
    else:
        parts = {"frozen": frozen_part(features[:, : model.dim], plan.survey.gray)}
    specialist_weight = _TINY_WEIGHT if plan.trained == "tiny" else _COPY_WEIGHT
    parts = fit_parts(parts, features, width, images.group_ids, views, specialist_weight)

    adapted = joined_encoder(Joined(model, job.bands, specialist, parts), images).with_close_up(job.close_up)
    # A later command finds these embeddings made.
    job.embedder(adapted, images).remember(join(parts, features[:, :width], features[:, width:]))
    return adapted


@dataclass(frozen=True)
class Views:
    """The features of views of the images at `rows`."""

    rows: np.ndarray
    features: Tensor

    def columns(self, columns: slice) -> Views:
        return Views(self.rows, self.features[:, columns])


def _views(embedder: Embedder, plan: AdaptationPlan, seed: int) -> Views:
    rows = evenly_spaced(np.arange(len(embedder.images)), plan.projected_views)
    policies = [Policy.parse(text) for text in (plan.policy, plan.harsh_policy) if text]
    features = []
    with embedder.progress.task("Embedding views", len(policies) * len(rows)) as advance:
        for number, policy in enumerate(policies):
            draw = Draw(seed, number, embedder.images.shapes[rows])
            sample = partial(policy.sample, views=1)
            view_plan = squashed_plan(sample, draw) if embedder.framing.squash else sample(draw)
            features.append(embedder.planned(rows, embedder.framing.applied_to(view_plan, draw.shapes), advance)[:, 0])
    return Views(np.tile(rows, len(policies)), torch.cat(features))


def frozen_part(embeddings: Tensor, gray: bool = False) -> Projection:
    """The frozen model's own embedding, which weighs as much as it can be trusted."""
    trust = float(np.exp(np.interp(spread(embeddings), _SPREADS, np.log(_FROZEN_WEIGHTS))))
    weight = max(trust, _FEW_IMAGES / len(embeddings), _GRAY_FROZEN_WEIGHT if gray else 0)
    return Projection(embeddings.mean(dim=0), None, min(weight, _FROZEN_WEIGHTS[1]))


def fit_parts(
    first: dict[str, Projection],
    features: Tensor,
    width: int | None = None,
    groups: np.ndarray | None = None,
    views: Views | None = None,
    specialist_weight: float = 1.0,
) -> dict[str, Projection]:
    """The parts of the embedding, after those in `first`.

    The first `width` features are the model's, and any others a specialist's. An image's neighbours are sought outside
    its group, which would show the patient or the scene, and not the class.
    """
    of_model = slice(0, width)
    of_specialist = slice(features[:, of_model].shape[1], None)
    layers = Components.of(features[:, of_model], _LAYER_COMPONENTS, views and views.columns(of_model))
    specialist = None
    if features[:, of_specialist].numel():
        specialist_views = views and views.columns(of_specialist)
        specialist = Components.of(features[:, of_specialist], _SPECIALIST_COMPONENTS, specialist_views)

    parts = dict(first)
    embeddings = layers.evened()
    for _ in range(_ROUNDS):
        neighbours = nearest_others(embeddings, NEIGHBOURS, groups)[1]
        parts["layers"] = layers.projection(neighbours)
        if specialist:
            parts["specialist"] = specialist.projection(neighbours, specialist_weight)
        embeddings = join(parts, features[:, of_model], features[:, of_specialist])
    if views:
        parts["appearance"] = layers.moved_by_views(_APPEARANCE_WEIGHT)
    return parts


@dataclass(frozen=True)
class Components:
    """The leading principal components of standardised features."""

    centre: Tensor
    axes: Tensor  # [feature, component]
    scores: Tensor  # [image, component]
    moves: Tensor | None = None  # [view, component]: from an image to its view

    @classmethod
    def of(cls, features: Tensor, count: int, views: Views | None = None) -> Components:
        centre = features.mean(dim=0)
        scale = features.std(dim=0, correction=0)
        scale = torch.where(scale > 1e-6 * centre.abs().clamp(min=1e-3), scale, torch.inf)  # constant features go
        standard = (features - centre) / scale
        count = max(1, min(count, len(features) // 2, features.shape[1]))
        directions = leading_axes(standard, count, spare=16, rounds=3)[1]
        axes = directions / scale[:, None]
        moves = None if views is None else (views.features - features[views.rows]) @ axes
        return cls(centre, axes, standard @ directions, moves)

    def evened(self) -> Tensor:
        """Unit embeddings in which to look for the first neighbours."""
        variances = self.scores.var(dim=0, correction=0)
        return normalize(self.scores * (1 + variances / (_BROAD_SHARE * variances.sum() + 1e-12)).rsqrt())

    def projection(self, neighbours: Tensor, weight: float = 1.0) -> Projection:
        """`neighbours` [image, k] are rows of the same images."""
        return Projection(self.centre, self.axes @ neighbour_whitening(self.scores, neighbours, self.moves), weight)

    def moved_by_views(self, weight: float) -> Projection:
        """The directions that views move most, such as colour. The other parts drop them, and they may be the class.

        So they are kept apart, as in LooC's spaces, for the labels to use or to ignore.
        """
        assert self.moves is not None
        directions = torch.linalg.svd(self.moves, full_matrices=False).Vh[:_APPEARANCE_COMPONENTS]
        return Projection(self.centre, self.axes @ directions.T, weight)
