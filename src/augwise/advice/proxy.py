"""A proxy model for training: contrastive learning, solved in closed form for a linear encoder on fixed features."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from augwise.advice.features import PatchFeatures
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
