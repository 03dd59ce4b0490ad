"""The everyday changes of lamp, lens and camera, their views of the labels, and which of them are safe to learn."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.regression import USUAL_PENALTY, enough_to_choose_by
from augwise.classifiers.targets import taking_turns
from augwise.classifiers.training_set import TrainingSet, Views, with_constant
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.numerics import left_out_errors
from augwise.views.draw import Draw
from augwise.views.ops import SMALLEST_SIZE, Blur, Jpeg, Op
from augwise.views.policy import AUTO, Policy, for_channels, stylised_source
from augwise.views.renderers.torch import finish

RobustOption = str | os.PathLike[str] | Policy

_MOST_VIEWS = 768  # of the single changes together: about 80 s of DINOv2-S on two cores
_MOST_PER_CHANGE = 256
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)  # a large odd factor, so that each change orders the images anew
_BLUR = 0.01  # the deviation of the Gaussian, as a share of the image's side
_LEAST_BLUR = 0.6  # in pixels: less changes nothing
_NOISE = 0.04  # its deviation, of values from 0 to 1
_JPEG_QUALITY = 25
_CLOSER = 0.85  # the share of each side that stays in view
# Another site changes many things at once, by chance amounts. A classifier needs more views to learn that.
_ANOTHER_CAMERA = (
    "crop(scale=0.2,max_scale=0.9,ratio=1.15)",
    "jitter(brightness=0.3,contrast=0.4,saturation=0.5,hue=0.12,p=1)",
    "gain(strength=0.2)",
    "gamma(strength=0.3,per_channel=0.3,p=0.8)",
    "blur(sigma=1.5,p=0.35)",
    "jpeg(min_quality=30,quality=90,p=0.3)",
)

# Views may raise the squared error on unchanged images by this share of it. Few labels could not prove the harm that
# a view does, so no proof is asked for.
_TOLERATED = 0.03
_PRICE = 0.06  # and by this share of the error that they remove from changed images
_NOT_LEARNT = 1e4  # the penalty of a row that is only scored


@dataclass(frozen=True)
class Change:
    """Either a fixed function of a batch [N,C,H,W], or a policy."""

    name: str
    apply: Callable[[Tensor], Tensor] | None = None
    policy: Policy | None = None
    key: str = ""  # in the cache. A fixed change that is altered needs another.
    is_compound: bool = False

    def embed(self, embedder: Embedder, rows: np.ndarray) -> Tensor:
        if self.apply is not None:
            return embedder.changed(rows, self.key, self.apply)
        assert self.policy is not None
        return embedder.augmented(rows, self.policy, 1)[:, 0]


def parse_robust(robust: RobustOption) -> Policy | None:
    """None stands for `auto`."""
    if isinstance(robust, str) and robust.strip().lower() == AUTO:
        return None
    policy = Policy.parse(robust)
    if stylised_source(policy):
        raise InputError("--robust cannot use texture's source. Leave the source out.")
    return policy


def changes_for(embedder: Embedder, policy: Policy | None = None) -> list[Change]:
    """Each op of the `policy` alone and always on, or without one the everyday changes."""
    images = embedder.images
    if policy is not None:
        ops = for_channels(policy, images.channels, embedder.progress).ops
        return [Change(op.name, policy=Policy((op.model_copy(update={"p": 1.0}),))) for op in ops]

    side = int(np.clip(embedder.typical_side, SMALLEST_SIZE, embedder.size))
    sigma = max(_LEAST_BLUR, _BLUR * side)
    blur = Blur(p=1, sigma=sigma, min_sigma=sigma)
    jpeg = Jpeg(p=1, quality=_JPEG_QUALITY, min_quality=_JPEG_QUALITY)
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "a quarter darker": partial(_gain, factors=(0.75,)),
        "a fifth brighter": partial(_gain, factors=(1.2,)),
        "less contrast": _less_contrast,
    }
    in_colour = images.channels == 3 and images.reading.channels != (1,)  # a gray camera has no tint
    if in_colour:
        functions["bluer"] = partial(_gain, factors=(0.88, 1.0, 1.12))
        functions["warmer"] = partial(_gain, factors=(1.12, 1.0, 0.88))
        functions["greener"] = partial(_gain, factors=(0.94, 1.08, 0.94))
        functions["paler"] = _paler
    functions["less sharp"] = partial(_at_side, side=side, change=partial(_with_op, op=blur))
    functions["noisier"] = partial(_at_side, side=side, change=_noisier)
    functions["heavily compressed"] = partial(_at_side, side=side, change=partial(_with_op, op=jpeg))
    functions["upside down"] = partial(torch.flip, dims=(2, 3))
    functions["closer"] = _closer
    changes = [Change(name, function, key=f"{name} at {side}") for name, function in functions.items()]
    if in_colour:
        changes.append(Change("another camera", policy=Policy.parse("+".join(_ANOTHER_CAMERA)), is_compound=True))
    return changes


def embed_views(embedder: Embedder, changes: list[Change], rows: np.ndarray, classes: np.ndarray) -> Views | None:
    """A bounded number of views of the labelled images `rows`, shared out evenly among their `classes` [row]."""
    if not changes or not len(rows):
        return None
    share = min(_MOST_VIEWS // sum(not change.is_compound for change in changes), _MOST_PER_CHANGE)
    digests = embedder.images.digests[rows]
    chosen = [
        rows[_choose(digests, classes, change.name, _MOST_PER_CHANGE if change.is_compound else share)]
        for change in changes
    ]
    features = [change.embed(embedder, own) for change, own in zip(changes, chosen, strict=True)]
    names = np.repeat([change.name for change in changes], [len(own) for own in chosen])
    return Views(torch.cat(features), np.concatenate(chosen), names)


def _choose(digests: np.ndarray, classes: np.ndarray, name: str, count: int) -> np.ndarray:
    """The classes take turns. An image's place in its queue follows from its pixels, so new labels displace few."""
    salt = np.uint64(zlib.crc32(name.encode()))
    tickets = (digests.astype(np.uint64) ^ salt) * _SCRAMBLER
    queue = tickets.argsort(kind="stable")
    return np.sort(queue[taking_turns(classes[queue])[:count]])


def _gain(views: Tensor, factors: tuple[float, ...]) -> Tensor:
    return (views * views.new_tensor(factors).view(-1, 1, 1)).clamp_(max=1)


def _less_contrast(views: Tensor) -> Tensor:
    return torch.lerp(views, views.mean(dim=(2, 3), keepdim=True), 1 / 3)


def _paler(views: Tensor) -> Tensor:
    return torch.lerp(views, views.mean(dim=1, keepdim=True), 0.4)


def _noisier(views: Tensor) -> Tensor:
    noise = torch.randn(views.shape[1:], generator=torch.Generator().manual_seed(0))
    return views + _NOISE * noise.to(views)


def _closer(views: Tensor) -> Tensor:
    top, left = (round(length * (1 - _CLOSER) / 2) for length in views.shape[2:])
    middle = views[..., top : views.shape[2] - top, left : views.shape[3] - left]
    return interpolate(middle, views.shape[2:], mode="bicubic").clamp_(0, 1)


def _with_op(views: Tensor, op: Op) -> Tensor:
    shapes = np.tile(views.shape[2:], (len(views), 1))
    plan = Policy((op,)).sample(Draw(0, 0, shapes), 1)
    return finish(views.clone(), plan, [op.name])[:, 0]


def _at_side(views: Tensor, side: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Blur, noise and compression befall a file's own pixels, which may be larger than those that the encoder sees."""
    small = interpolate(views, (side, side), mode="bicubic", antialias=True).clamp_(0, 1)
    difference = interpolate(change(small) - small, views.shape[2:], mode="bicubic")
    return (views + difference).clamp_(0, 1)


def harmless_changes(metric: NeighbourMetric, training: TrainingSet) -> list[str]:
    """Those whose views do little harm to the unchanged images, when each is left out with its views and its group.

    Where the class is a tint or a brightness, a view that changes it looks like another class (Xiao et al. 2021).
    """
    if not len(training.views):
        return []
    errors = _LeftOutErrors(enough_to_choose_by(training).through(metric.maps(metric.given_weights)[0]))
    without_views = errors.clean([])

    @cache
    def excess(*names: str) -> float:
        return errors.clean(list(names)) - (1 + _TOLERATED) * without_views

    @cache
    def price(name: str) -> float:
        return _PRICE * max(0, errors.changed(name, learnt=[]) - errors.changed(name, learnt=[name]))

    def is_harmless(*names: str) -> bool:
        return excess(*names) <= 0 or any(excess(*names) <= price(name) for name in names)

    kept = list(filter(is_harmless, training.views.names))
    # Changes that do little harm alone may do much together.
    while kept and not is_harmless(*kept):
        kept.remove(max(kept, key=lambda name: excess(name) - price(name)))
    return kept


class _LeftOutErrors:
    """Mean squared errors of ridge regressions that learn from the images, and from the views of some changes."""

    def __init__(self, training: TrainingSet) -> None:
        views = training.views
        points, outputs = map(torch.cat, zip(*training.batches(), strict=True))
        # The rows are the images, the views as they are learnt from, and the views as they are scored.
        self._points = torch.cat([points, with_constant(views.features)])
        self._outputs = torch.cat([outputs, training.outputs(views.rows)])
        self._groups = training.group_numbers[np.concatenate([np.arange(len(training)), views.rows, views.rows])]
        self._penalties = torch.full((len(self._points),), USUAL_PENALTY)
        self._penalties[len(points) :] = _NOT_LEARNT
        self._training = training

    def clean(self, learnt: list[str]) -> float:
        images = np.arange(len(self._training))
        return self._error(np.concatenate([self._views_under(learnt), images]), len(images))

    def changed(self, name: str, learnt: list[str]) -> float:
        images = np.arange(len(self._training))
        scored = self._views_under([name]) + len(self._training.views)
        return self._error(np.concatenate([self._views_under(learnt), images, scored]), len(scored))

    def _views_under(self, changes: list[str]) -> np.ndarray:
        return len(self._training) + np.flatnonzero(np.isin(self._training.views.changes, changes))

    def _error(self, rows: np.ndarray, count: int) -> float:
        """Of the last `count` of the `rows`."""
        if not count:
            return 0.0
        points = self._points[rows]
        outputs = self._outputs[rows]
        errors = left_out_errors(points @ points.T, outputs, self._penalties[rows], self._groups[rows])
        shortfalls = self._training.target.shortfalls(errors, outputs)
        return float(shortfalls[-count:].square().sum(dim=1).mean())
