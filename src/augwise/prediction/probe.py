"""The linear classifier of `predict`: a blend of ridge regression, which needs fewer labels, and logistic regression.

Whatever is chosen from labels here is chosen again inside each fold, so cross-validation is not flattered by it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from augwise.classifiers.linear import LinearProbe, LogisticProblem
from augwise.data.imageset import NO_LABEL, Findings, Labels
from augwise.embeddings import chunks
from augwise.prediction.space import Space, Weights

_PENALTIES, _USUAL_PENALTY = (0.03, 0.1, 0.3, 1.0), 0.2
_LOGISTIC_C = 30.0  # as in scikit-learn
# Of labels times classes. Beyond it logistic regression would take minutes, and ridge regression stands alone.
_LARGEST_LOGISTIC = 2_000_000
_MOST_FOR_CHOOSING = 600
# What turns ridge regression's outputs into logits lies in this range.
_SHARPNESS = torch.tensor([2.0, 3.0, 4.5, 7.0, 10.0, 15.0])
# A choice counts the evidence of a label as this much, since leave-one-out losses are not independent.
_EVIDENCE = 0.5
# Other weights for a joined encoder's later parts, and the standard errors by which they must beat the given ones.
_PART_FACTORS, _CLEARLY = (0.0, 0.5, 2.0), 2.0
# The blend that is expected before any label is seen: factors on the ridge and on the logistic regression.
_USUAL_BLEND = np.log([6.0, 0.2])
_MOST_FOR_BLENDING = 1_000_000  # logits


def labelled_rows(labels: Labels | Findings, without: np.ndarray | None = None) -> np.ndarray:
    rows = np.flatnonzero(labels.known if isinstance(labels, Findings) else labels.codes != NO_LABEL)
    return rows if without is None else np.setdiff1d(rows, without)


@dataclass(frozen=True)
class Examples:
    """Labelled images. `targets` are class numbers [image], or booleans [image, finding]."""

    space: Space
    unit: Tensor
    targets: Tensor
    names: list[str]
    group_ids: np.ndarray | None

    @classmethod
    def of(
        cls, space: Space, features: Tensor, labels: Labels | Findings, rows: np.ndarray, group_ids: np.ndarray | None
    ) -> Examples | None:
        """Of these `rows`, with the classes that occur in them. None until they tell two images apart."""
        if isinstance(labels, Findings):
            present = np.flatnonzero(labels.present[rows].any(axis=0))
            targets = labels.present[rows][:, present]
        else:
            present, targets = np.unique(labels.codes[rows], return_inverse=True)
        if not (targets != targets[:1]).any():
            return None
        unit = chunks.rows_of(features, rows)
        for part in unit.split(chunks.ROWS):
            part.copy_(space.unit(part))
        names = [labels.classes[code] for code in present]
        return cls(space, unit, torch.from_numpy(targets), names, None if group_ids is None else group_ids[rows])

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: np.ndarray) -> Examples:
        group_ids = None if self.group_ids is None else self.group_ids[rows]
        return Examples(self.space, chunks.rows_of(self.unit, rows), self.targets[rows], self.names, group_ids)

    @property
    def classes(self) -> int:
        return len(self.names)

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @property
    def counts(self) -> Tensor:
        """[class]"""
        return self.targets.sum(dim=0) if self.multilabel else self.targets.bincount(minlength=self.classes)

    def members(self, logistic: bool = True) -> LinearProbe:
        """Both regressions as one probe: the ridge's outputs, then the other's. Without `logistic` those are zero."""
        ridge = self.ridge
        other = self.logistic() if logistic else LinearProbe(0 * ridge.weight, 0 * ridge.bias)
        return LinearProbe(torch.cat([ridge.weight, other.weight], dim=1), torch.cat([ridge.bias, other.bias]))

    def blended(self, blend: Tensor, logistic: bool) -> LinearProbe:
        members = self.members(logistic)
        return LinearProbe(blend @ members.weight.unflatten(1, (2, -1)), blend @ members.bias.view(2, -1))

    @property
    def can_be_validated(self) -> bool:
        several_groups = self.group_ids is None or len(np.unique(self.group_ids)) > 1
        return several_groups and bool((self.targets != self.targets[:1]).any())

    @property
    def suits_logistic(self) -> bool:
        return len(self) * self.classes <= _LARGEST_LOGISTIC

    def logistic(self) -> LinearProbe:
        scale = self.space.scale(self.part_weights)
        unit = self.unit if len(self.space.parts) == 1 else self.unit * scale
        probe = LogisticProblem(unit, self.targets, self.classes, standardise=False).solve(
            1 / (_LOGISTIC_C * len(self))
        )
        return LinearProbe(probe.weight if len(self.space.parts) == 1 else scale[:, None] * probe.weight, probe.bias)

    @cached_property
    def ridge(self) -> LinearProbe:
        """A mean over maps of the space and over penalties, each weighted by how well it predicts left-out labels."""
        maps, few = [*self.space.maps(self.part_weights), self.space.scale(self.part_weights).diag()], self._few
        losses = torch.stack([few._left_out_losses(few.unit @ each, _PENALTIES).sum(dim=1) for each in maps])
        shares = (-_EVIDENCE * losses).flatten().softmax(dim=0).view(len(maps), -1)
        weight, bias = torch.zeros(self.unit.shape[1], self.classes), torch.zeros(self.classes)
        for each, own in zip(maps, shares, strict=True):
            if own.sum() > 0.01:
                solution = self._solve(each, own)
                weight += each @ solution[:-1]
                bias += solution[-1]
        return LinearProbe(weight, bias)

    @cached_property
    def part_weights(self) -> Weights:
        """The given ones, unless others are clearly better. The first part, the frozen model, may stand alone."""
        given, few = self.space.given_weights, self._few
        groups = np.arange(len(few)) if few.group_ids is None else np.unique(few.group_ids, return_inverse=True)[1]
        if len(given) == 1 or groups.max() < 2:
            return given
        candidates = [given, *((1.0, *(factor,) * (len(given) - 1)) for factor in _PART_FACTORS)]
        losses = [few._left_out_losses(few.unit * self.space.scale(each), (_USUAL_PENALTY,))[0] for each in candidates]
        gains = np.array([np.bincount(groups, (losses[0] - each).numpy()) for each in losses])
        clear = gains.mean(axis=1) > _CLEARLY * gains.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
        return candidates[int((gains.mean(axis=1) * clear).argmax())]

    @cached_property
    def _few(self) -> Examples:
        """Enough to choose by. Whole classes are taken where they are many, so that each keeps some company."""
        if len(self) <= _MOST_FOR_CHOOSING:
            return self
        order = np.random.RandomState(0).permutation(len(self))
        if self.multilabel:
            return self[order[:_MOST_FOR_CHOOSING]]
        codes = self.targets.numpy()[order]
        commonest = np.bincount(codes).argsort(kind="stable")[-_MOST_FOR_CHOOSING // 10 :]
        few = self[order[np.isin(codes, commonest)][:_MOST_FOR_CHOOSING]]
        present, targets = few.targets.unique(return_inverse=True)
        return Examples(self.space, few.unit, targets, [self.names[code] for code in present], few.group_ids)

    def _outputs(self, rows: slice = slice(None)) -> Tensor:
        """What ridge regression aims at. A finding is present above zero."""
        targets = self.targets[rows]
        return targets.float() - 0.5 if targets.ndim == 2 else (targets[:, None] == torch.arange(self.classes)).float()

    def _left_out_losses(self, points: Tensor, penalties: tuple[float, ...]) -> Tensor:
        """[penalty, image]: the log loss of a fit without the image's group, which has a closed form."""
        outputs, kernel, losses = self._outputs(), points @ points.T + 1, []
        for penalty in penalties:
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + penalty * torch.eye(len(self))))
            if self.group_ids is None:
                errors = inverse @ outputs / inverse.diag()[:, None]
            else:
                together = torch.from_numpy(self.group_ids[:, None] == self.group_ids)
                errors = torch.linalg.solve(inverse * together, inverse @ outputs)
            by_sharpness = log_loss(_SHARPNESS[:, None, None] * (outputs - errors), self.targets)
            losses.append(by_sharpness[by_sharpness.sum(dim=1).argmin()])
        return torch.stack(losses)

    def _solve(self, mapping: Tensor, shares: Tensor) -> Tensor:
        """[feature + 1, class], the bias last: the sum of each penalty's solution times its share."""

        def points(rows: slice) -> Tensor:
            return pad(self.unit[rows] @ mapping, (0, 1), value=1)

        if dual := len(self) <= len(mapping):
            everything = points(slice(None))
            gram, aim = everything @ everything.T, self._outputs()
        else:
            gram, aim = torch.zeros(len(mapping) + 1, len(mapping) + 1), torch.zeros(len(mapping) + 1, self.classes)
            for first in range(0, len(self), chunks.ROWS):
                chunk = points(rows := slice(first, first + chunks.ROWS))
                gram.addmm_(chunk.T, chunk)
                aim.addmm_(chunk.T, self._outputs(rows))
        solution = torch.zeros_like(aim)
        for share, penalty in zip(shares, _PENALTIES, strict=True):
            if share > 0.001:
                solution += share * torch.linalg.solve(gram.double() + penalty * torch.eye(len(gram)), aim.double())
        return everything.T @ solution if dual else solution


def log_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """[..., image], from `logits` [..., image, class]."""
    if targets.ndim == 2:
        return (softplus(logits) - logits * (targets * (1 - smoothing) + smoothing / 2)).sum(dim=-1)
    own = logits[..., torch.arange(len(targets)), targets]
    return logits.logsumexp(dim=-1) - (1 - smoothing) * own - smoothing * logits.mean(dim=-1)


def choose_blend(held_out: Tensor, targets: Tensor) -> Tensor:
    """The factors on the two members that make the labels likeliest, from `held_out` [image, repeat, member, class].

    This also calibrates them, as a temperature would (Guo et al. 2017). The labels are smoothed as Platt's are, so
    that a few images without a mistake do not give certainty.
    """
    from scipy.optimize import minimize

    rows = np.random.RandomState(0).permutation(len(targets))[: _MOST_FOR_BLENDING // held_out.shape[-1]]
    members, targets = held_out[rows].permute(1, 0, 3, 2).contiguous(), targets[rows]

    @torch.enable_grad()
    def loss_and_gradient(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        blend = torch.tensor(np.exp(logarithms), dtype=torch.float32, requires_grad=True)
        loss = log_loss(members @ blend, targets, smoothing=1 / (len(rows) + 2)).mean(dim=0).sum()
        (slope,), away = torch.autograd.grad(loss, blend), logarithms - _USUAL_BLEND
        return loss.item() + away @ away / 2, (slope * blend.detach()).numpy() + away

    bounds = [(each - 6, each + 3) for each in _USUAL_BLEND]
    found = minimize(loss_and_gradient, _USUAL_BLEND, method="L-BFGS-B", jac=True, bounds=bounds, tol=1e-4)
    return torch.tensor(np.exp(found.x), dtype=torch.float32)
