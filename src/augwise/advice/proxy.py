"""A proxy model for training: contrastive learning, solved in closed form for a linear encoder on fixed features."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, normalize, unfold

from augwise.data.imageset import ImageSet, evenly_spaced
from augwise.data.pixels import Pixels
from augwise.device import Machine, is_accelerator, with_float64
from augwise.numerics import whitening
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy
from augwise.views.render import render, render_clean
from augwise.views.renderers.torch.transfer import keep_on_device

VIEWS = 4  # of each image: enough to measure how its views differ
MOST_DIRECTIONS = 32  # a short run learns about this many
_RIDGE = 0.03  # keeps directions that no view moves from dominating
_DIRECTIONS_FOR_EASE = 16  # the first of these say how easily views are matched
_PIXELS_AT_ONCE = 128 * 24 * 24  # their responses fit a processor's cache
_PIXELS_FOR_FILTERS = 500 * 24 * 24  # enough patches to choose the filters from

_PATCH = 4  # pixels a side
_FILTERS = 64  # each gives eight features
_MOST_PATCHES = 30_000  # enough to whiten by
_WHITENING_FLOOR = 0.01  # so that noise is not stretched
_LOG_FLOOR = 0.05  # keeps the logarithm finite


@dataclass(frozen=True)
class Training:
    """The run that the advice is for."""

    size: int = 32
    slow: bool = False  # another network than `tiny`, trained from scratch for as long as a CPU allows


@dataclass(frozen=True)
class Learnt:
    """What the proxy model makes of a policy. The directions that best tell images apart come first."""

    clean: Tensor  # [image, direction]
    augmented: Tensor  # the same for one view of each
    ease: float  # how well the first directions already tell images apart: 0 if not at all


class ProxyModel:
    """Every policy gets the same random numbers, so that two differ by their ops alone."""

    def __init__(self, images: ImageSet, size: int, training: Training, seed: int, machine: Machine) -> None:
        self.size, self.seed, self.training, self.machine = size, seed, training, machine
        self.pixels, self._device = images.batch(np.arange(len(images))).compact(), with_float64(machine.device)
        self._resident = keep_on_device(self.pixels, self._device) if is_accelerator(self._device) else None
        some = self.pixels.select(evenly_spaced(np.arange(len(images)), max(16, _PIXELS_FOR_FILTERS // size**2)))
        self._features = PatchFeatures(render_clean(some, size), seed, self._device)
        clean = self._embed(Plan.clean(self.pixels.shapes))[:, 0]
        self._mean, self._std = clean.mean(dim=0), clean.std(dim=0) + 1e-3
        self._clean = (clean - self._mean) / self._std

    def plan(self, pixels: Pixels, policy: Policy, views: int) -> Plan:
        return policy.sample(Draw(self.seed, 0, pixels.shapes), views).shrunk(self.training.size, self.size)

    def _embed(self, plan: Plan) -> Tensor:
        """[image, view, feature]"""
        at_once = _PIXELS_AT_ONCE * (1 if self._resident is None else 32)
        count, step = len(self.pixels), max(1, at_once // (plan.shape[1] * self.size**2))
        parts = (np.arange(first, min(first + step, count)) for first in range(0, count, step))
        views = (
            render(self.pixels.select(part), plan[part], self.size, self._device, self._resident) for part in parts
        )
        return torch.cat([self._features(part.flatten(0, 1)) for part in views]).unflatten(0, plan.shape)

    def learn(self, policy: Policy) -> Learnt:
        features = self._embed(self.plan(self.pixels, policy, VIEWS)).sub_(self._mean).div_(self._std)
        centre = features.mean(dim=(0, 1))
        ratios, directions = invariant_directions(features - centre)
        ease = float(ratios[:_DIRECTIONS_FOR_EASE].log1p().mean())
        clean, augmented = (((each - centre) @ directions).cpu() for each in (self._clean, features[:, 0]))
        return Learnt(clean, augmented, ease)


def invariant_directions(features: Tensor) -> tuple[Tensor, Tensor]:
    """Of centred [image, view, feature]: where images differ most, measured against how one image's views differ.

    Returns those ratios of variances, and the directions [feature, direction], scaled to unit variance in all.
    """
    means = features.mean(dim=1)
    deviations = (features - means[:, None]).flatten(0, 1)
    between, within = means.T @ means / len(means), deviations.T @ deviations / (len(deviations) - len(means))
    whitened = whitening(within, _RIDGE * (within + between).diagonal().mean() + 1e-6)
    ratios, axes = torch.linalg.eigh(whitened.T @ between @ whitened)
    ratios, axes = ratios.flip(0)[:MOST_DIRECTIONS].clamp(min=0), axes.flip(1)[:, :MOST_DIRECTIONS]
    return ratios, whitened @ axes / (1 + ratios).sqrt()


class PatchFeatures:
    """How strongly each quarter of a view responds to patches of the data itself.

    Whitened patches serve as filters (Coates et al. 2011), rectified in both signs.
    """

    def __init__(self, views: Tensor, seed: int, device: torch.device) -> None:
        patches = unfold(views, _PATCH, stride=2).transpose(1, 2).flatten(0, 1)
        patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(seed))[:_MOST_PATCHES]]
        patches = patches - (mean := patches.mean(dim=0))
        covariance = patches.T @ patches / len(patches)
        whitened = whitening(covariance, _WHITENING_FLOOR * covariance.diagonal().mean() + 1e-8, symmetric=True)
        filters = normalize(patches[:_FILTERS] @ whitened) @ whitened
        filters = filters / (patches @ filters.T).std(dim=0).clamp(min=1e-6)[:, None]
        self._filters = filters.view(-1, views.shape[1], _PATCH, _PATCH).to(device, memory_format=torch.channels_last)
        self._shifts = -(filters @ mean).to(device)

    def __call__(self, views: Tensor) -> Tensor:
        """[view, channel, row, column] to [view, feature]."""
        responses = conv2d(views.contiguous(memory_format=torch.channels_last), self._filters, self._shifts, 2, 1)
        # relu(x) and relu(-x) are (|x| + x) / 2 and (|x| - x) / 2, which spares a copy of the responses.
        signed = avg_pool2d(responses, responses.shape[2] // 2)
        absolute = avg_pool2d(responses.abs_(), responses.shape[2] // 2)
        # Under a logarithm a change of contrast is a shift, which a linear encoder can ignore as a network would.
        return torch.cat([absolute + signed, absolute - signed], dim=1).flatten(1).clamp_(min=0).add_(_LOG_FLOOR).log_()
