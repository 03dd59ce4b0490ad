"""How far a change of site has pushed a classifier's logits, found without labels.

Subtracting the new images' mean would take other class shares for such a push. So the logits are fitted by a mixture
with one Gaussian for each class, in which the shares are free and all Gaussians have moved together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from augwise.classifiers.targets import Target

_EM_STEPS = 30
# The move is believed if it makes each image this much likelier, in nats. Unchanged folders gain less.
_LEAST_GAIN = 0.3
# Added to each class's count, so that no class is lost for good in an early step.
_PSEUDO_COUNT = 0.5
# The classes lie at least this share of the logits' spread apart, or the Gaussians could merge into one.
_LEAST_SEPARATION = 0.5


class _Mixture(NamedTuple):
    offsets: Tensor
    log_likelihood: float


def logit_offsets(target: Target, logits: Tensor) -> Tensor:
    """[class]: what to subtract from `logits` [image, class]. It is zero unless they have clearly moved."""
    if target.exclusive:
        return _class_offsets(logits)
    # A finding is a choice between two classes.
    pairs = [_class_offsets(torch.stack([column, -column], dim=1) / 2) for column in logits.T]
    return torch.stack([present - absent for present, absent in pairs])


def _class_offsets(logits: Tensor) -> Tensor:
    logits = (logits - logits.mean(dim=1, keepdim=True)).double()
    none = torch.zeros_like(logits[0])
    unmoved = _fit_mixture(logits, none, may_move=False)
    candidates = [_fit_mixture(logits, start, may_move=True) for start in (none, logits.mean(dim=0))]
    moved = max(candidates, key=lambda mixture: mixture.log_likelihood)
    return (moved.offsets if moved.log_likelihood - unmoved.log_likelihood > _LEAST_GAIN else none).float()


def _fit_mixture(logits: Tensor, offsets: Tensor, may_move: bool) -> _Mixture:
    """By expectation maximisation. An image of a class has the `offsets`, and a lead in that class's own logit."""
    images, classes = logits.shape
    chances = (logits - offsets).softmax(dim=1)
    log_joint = chances.log()
    for _ in range(_EM_STEPS):
        shares = chances.mean(dim=0)
        if may_move:
            covariance = ((logits - logits.mean(dim=0)) * (chances - shares)).sum() / images
            lead = covariance / (1 - shares.square().sum() + 1e-9)
            lead = lead.clamp(min=_LEAST_SEPARATION * logits.std(dim=0).mean())
            offsets = logits.mean(dim=0) - lead * (shares - 1 / classes)
        else:
            lead = (logits * chances).sum() / (images * (1 - 1 / classes))

        left = logits - offsets
        squares = left.square().sum(dim=1, keepdim=True) - 2 * lead * left + lead**2 * (1 - 1 / classes)
        variance = (chances * squares).sum() / (images * (classes - 1)) + 1e-9
        prior = (images * shares + _PSEUDO_COUNT) / (images + classes * _PSEUDO_COUNT)
        log_joint = prior.log() - squares / (2 * variance) - (classes - 1) / 2 * variance.log()
        chances = log_joint.softmax(dim=1)
    return _Mixture(offsets, float(log_joint.logsumexp(dim=1).mean()))
