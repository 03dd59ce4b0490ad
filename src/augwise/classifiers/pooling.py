"""One answer for a group of images: the mean of their logits, or of the most telling few, calibrated on groups.

It is stored with the classifier, so it holds logits and labels, and no group's name.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.cross_validation import assign_folds, splits_of
from augwise.classifiers.evidence import Evidence, EvidenceInfo
from augwise.classifiers.linear import minimise
from augwise.classifiers.targets import Target

# The shares of a group's images that may count as its most telling.
TELLING_SHARES = (0.1, 0.03)
_USUAL_LOGIT = 4.0  # the standard deviation of a group's logit, before any label is seen

Members = Sequence[np.ndarray]  # [group]: its images


class Rule(NamedTuple):
    """A class's score in a group is the mean of its highest logits, each less that of the `background` class."""

    share: float = 1
    background: int | None = None  # what a group is if it shows nothing else

    def count(self, images: int) -> int:
        return math.ceil(round(self.share * images, 6))

    def scores(self, logits: Tensor) -> Tensor:
        """[image, class]"""
        return logits if self.background is None else logits - logits[:, self.background, None]

    def pooled(self, logits: Tensor, members: Members) -> Tensor:
        """[group, class]"""
        return torch.stack([self.scores(logits[own]).topk(self.count(len(own)), 0).values.mean(0) for own in members])


MEAN = Rule()


class GroupEvidence(BaseModel):
    """An `Evidence` with a row for each labelled group. It is small, and so lies among the classifier's facts."""

    info: EvidenceInfo
    logits: list[list[float]]
    truth: list[int] | list[float] | list[list[bool]]
    chosen_by: list[str]
    pool: list[list[float]]  # of groups without a label
    partly_labelled: bool  # some groups were taken to be what a few of their images are

    def restored(self) -> Evidence:
        logits, pool = (torch.tensor(each).view(-1, len(self.info.classes)) for each in (self.logits, self.pool))
        return Evidence(self.info, logits[:, None], torch.tensor(self.truth), np.array(self.chosen_by), None, pool)


class Pooling(BaseModel):
    rule: Rule = MEAN
    # Only groups had labels, so the images that the classifier learnt from were chosen by `witnesses`.
    from_witnesses: bool = False
    scale: float = 1
    bias: list[float] = []
    evidence: GroupEvidence | None = None

    def logits(self, image_logits: Tensor, members: Members) -> Tensor:
        """[group, class]. A class that an update added has no bias."""
        pooled = self.rule.pooled(image_logits, members)
        return self.scale * pooled + torch.tensor([*self.bias, *[0.0] * (pooled.shape[1] - len(self.bias))])


def members_of(numbers: np.ndarray) -> list[np.ndarray]:
    """From each image's group. They come in the order of the groups' numbers."""
    order = numbers.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def calibration(target: Target, pooled: Tensor, truth: Tensor) -> tuple[float, Tensor]:
    """The positive factor and the bias [class] that make the groups' labels likeliest, by Platt's method."""
    centre = pooled.mean(dim=0)
    spread = max(float((pooled - centre).square().mean().sqrt()), 1e-6)
    standard = (pooled - centre) / spread
    aims = target.smoothed(target.marks(truth, pooled.shape[1]), 1 / (len(truth) + 2))

    def loss_and_gradient(unknowns: Tensor) -> tuple[Tensor, Tensor]:
        factor, bias = unknowns[0].exp(), unknowns[1:]
        logits = factor * standard + bias
        errors = target.probabilities(logits) - aims
        terms = torch.cat([factor[None], bias])
        slope = torch.cat([(errors * standard).sum()[None], errors.sum(dim=0)]) + terms / _USUAL_LOGIT**2
        slope[0] *= factor
        return target.loss(logits, aims).sum() + terms.square().sum() / (2 * _USUAL_LOGIT**2), slope

    found = minimise(loss_and_gradient, torch.full((1 + pooled.shape[1],), len(truth) ** -0.5))
    factor = float(found[0].exp()) / spread
    return factor, found[1:] - factor * centre


def calibrated_losses(target: Target, pooled: Tensor, truth: Tensor) -> Tensor:
    """[group], of scores whose groups were left out. The better rule has the lower."""
    factor, bias = calibration(target, pooled, truth)
    return target.loss(factor * pooled + bias, target.marks(truth, pooled.shape[1]))


def held_out_logits(target: Target, pooled: Tensor, truth: Tensor) -> Tensor:
    """[group, class], each under a calibration that never saw it."""
    logits = torch.zeros_like(pooled)
    for _, held, kept in splits_of(assign_folds(target.strata(truth), None, repeats=1)):
        factor, bias = calibration(target, pooled[kept], truth[kept])
        logits[held] = factor * pooled[held] + bias
    return logits
