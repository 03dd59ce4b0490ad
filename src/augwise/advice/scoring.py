"""Score a policy by how much of the labels the proxy model's first directions explain, and search for the best."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from augwise.advice.proxy import MOST_DIRECTIONS, Learnt, ProxyModel, Training
from augwise.advice.results import Difference
from augwise.classifiers.metrics import Z, variance_of_mean
from augwise.classifiers.targets import FINDINGS
from augwise.data.imageset import NO_LABEL, Findings, ImageSet, target_of
from augwise.data.splits import folds
from augwise.numerics import ridge_from_moments
from augwise.views.ops import OPS
from augwise.views.policy import Policy, suited, without

# One set of constants for all data. They were chosen on the training images of five sets: see docs/advice.md.
_RANKS = (6, 8, 12, 16, 24, MOST_DIRECTIONS)
_AUGMENTED_SHARE = 0.125  # of the score comes from views, and the rest from clean images
_RARE_OP_COST = 0.05  # for each op that is not among the common ones
# The costs of ease and of gray. A slow network is still far from matching even easy views when it stops.
_COSTS = (0.12, 0.02)
_COSTS_IF_SLOW = (0.03, 0.08)
# A teacher was trained to ignore colour, so the classes that it supplies overrate `gray`.
_TEACHERS_GRAY_COST = 0.02
# The cost of ease grows with each doubling of the training size, between the two sizes at which it was measured.
_EASE_COST_PER_DOUBLING = 0.12
_SMALL = 32
_LARGE = 96
_FOLDS = 10  # of the cross-validation
_RIDGE = 0.05  # of the regression on the labels
_FEWEST_LABELS = 6  # with fewer, a column cannot be cross-validated
# A share of the best score. Within it, the proxy model's own error is larger than the difference.
TOO_CLOSE_TO_CALL = 0.04

# Each op's settings, from mild to strong. An op that is not listed, such as a user's, has its defaults alone.
_LEVELS = {
    "crop": ("scale=0.6", "scale=0.4", "scale=0.2", "scale=0.08"),
    "tilt": ("degrees=15", "degrees=180"),
    "jitter": ("strength=0.125", "strength=0.25", "strength=0.5", "strength=1"),
}
_COMMON_OPS = ("gray", "jitter", "crop", "flip", "blur", "rotate")
STANDARD = Policy.parse("standard")
# For images that nothing is known about. It keeps colour and detail, which medical, satellite and industrial images
# need, and in short runs it was the best policy on satellite images and flowers.
SAFEST = Policy.parse("crop(scale=0.2)+jitter(strength=0.125)")
# Colour is kept by dropping gray and easing jitter together, which no single move may find.
_COLOUR_KEEPING = Policy.parse("crop(scale=0.2)+flip+jitter(strength=0.125)")
MOST_POLICIES = 70


class Column:
    """The images that one label column can judge by, in folds that keep their groups whole."""

    def __init__(self, codes: np.ndarray, group_ids: np.ndarray | None) -> None:
        counts = np.bincount(codes[codes != NO_LABEL], minlength=1)
        self.rows = np.flatnonzero((codes != NO_LABEL) & (counts[codes] > 1))
        classes, self.codes = np.unique(codes[self.rows], return_inverse=True)
        self.group_ids = np.unique(self.rows if group_ids is None else group_ids[self.rows], return_inverse=True)[1]
        self.usable = len(classes) > 1 and len(self.rows) >= _FEWEST_LABELS and self.group_ids.max() > 0
        if self.usable:
            self._folds = folds(self.codes, None if group_ids is None else self.group_ids, _FOLDS)
            self._targets = one_hot(torch.from_numpy(self.codes)).float()

    @classmethod
    def of_findings(cls, findings: Findings, group_ids: np.ndarray | None) -> Column:
        """Each finding counts as a column of two classes. The codes are each image's rarest finding."""
        present = torch.from_numpy(findings.present)
        column = cls(np.where(findings.known, FINDINGS.strata(present), NO_LABEL), group_ids)
        column._targets = torch.cat([present, ~present], dim=1)[column.rows] / len(findings.classes) ** 0.5
        return column

    def explained(self, embeddings: Tensor) -> np.ndarray:
        """[image]: what a cross-validated ridge regression gives its class: on average 0 by chance, and 1 at best."""
        inputs = pad(normalize(embeddings[self.rows]) * embeddings.shape[1] ** 0.5, (0, 1), value=1)
        gram, moments, given = inputs.T @ inputs, inputs.T @ self._targets, torch.zeros(len(inputs))
        penalties = pad(torch.full((embeddings.shape[1],), _RIDGE), (0, 1))
        for fold in np.unique(self._folds):
            held = torch.from_numpy(np.flatnonzero(self._folds == fold))
            rows, targets = inputs[held], self._targets[held]
            others = len(inputs) - len(held)
            weights = ridge_from_moments(gram - rows.T @ rows, moments - rows.T @ targets, others * penalties)
            given[held] = (rows @ weights * targets).sum(dim=1)
        chances = self._targets @ self._targets.mean(dim=0)
        return ((given - chances) / (1 - chances.mean())).double().numpy()

    def kept(self, learnt: Learnt) -> np.ndarray:
        """[image]: the mean over several ranks, of the clean images and a little of their views."""
        parts = ((1 - _AUGMENTED_SHARE, learnt.clean), (_AUGMENTED_SHARE, learnt.augmented))
        explained = [share * self.explained(z[:, :rank]) for share, z in parts for rank in _RANKS]
        return np.sum(explained, axis=0) / len(_RANKS)

    def mean(self, values: np.ndarray) -> Difference:
        variance = variance_of_mean(values - values.mean(), self.group_ids)
        return Difference(value=values.mean(), margin=Z * math.sqrt(variance))


def label_columns(images: ImageSet) -> dict[str, Column]:
    """Those that can be judged by, the target first. None of them, unless the target can."""
    columns = {name: Column(labels.codes, images.group_ids) for name, labels in images.columns.items()}
    if images.findings and images.target_name:
        columns[images.target_name] = Column.of_findings(images.findings, images.group_ids)
    usable = (target := target_of(columns)) is not None and target.usable
    return {name: column for name, column in columns.items() if usable and column.usable}


def discount(policy: Policy, learnt: Learnt, training: Training, by_teacher: bool = False) -> float:
    """A network learns less from views that are easy to match, and pays more for an odd op than the proxy does."""
    names, (ease_cost, gray_cost) = [op.name for op in policy.ops], _COSTS_IF_SLOW if training.slow else _COSTS
    ease_cost += _EASE_COST_PER_DOUBLING * math.log2(min(max(training.size, _SMALL), _LARGE) / _SMALL)
    cost = ease_cost * learnt.ease + _RARE_OP_COST * sum(name not in _COMMON_OPS for name in names)
    return math.exp(-cost - ("gray" in names) * (gray_cost + _TEACHERS_GRAY_COST * by_teacher))


class PolicyScorer:
    """It remembers every policy that it has scored. The first column is the target."""

    def __init__(
        self, proxy: ProxyModel, images: ImageSet, on_score: Callable[[], object], by_teacher: bool = False
    ) -> None:
        self.columns = label_columns(images)
        self.proxy, self.on_score, self.by_teacher = proxy, on_score, by_teacher
        self.scored: dict[Policy, dict[str, np.ndarray]] = {}

    def _values(self, policy: Policy, column: str) -> np.ndarray:
        if policy not in self.scored:
            learnt = self.proxy.learn(policy)
            share = discount(policy, learnt, self.proxy.training, self.by_teacher)
            self.scored[policy] = {name: share * each.kept(learnt) for name, each in self.columns.items()}
            self.on_score()
        return self.scored[policy][column]

    @property
    def target(self) -> str:
        return next(iter(self.columns))

    def score(self, policy: Policy, column: str | None = None) -> Difference:
        column = column or self.target
        return self.columns[column].mean(self._values(policy, column))

    def gain(self, policy: Policy, over: Policy, column: str | None = None) -> Difference:
        """Paired: both are judged on the same images."""
        column = column or self.target
        return self.columns[column].mean(self._values(policy, column) - self._values(over, column))


def _searched_ops() -> list[str]:
    """All but JPEG, whose blocks the proxy model's shrunk images are too small to show."""
    return [op for op in OPS if op != "jpeg"]


def _levels(op: str) -> list[str]:
    return [f"{op}({setting})" for setting in _LEVELS.get(op, ("",))]


def with_term(policy: Policy, term: str) -> Policy:
    """The op that `term` spells takes the place of the policy's own."""
    (op,) = Policy.parse(term).ops
    return Policy.parse(f"{without(policy, op.name)}+{op}")


def search(score: Callable[[Policy], float], channels: int) -> Policy:
    """Change one op at a time, for as long as that helps and `MOST_POLICIES` allows."""
    scores: dict[Policy, float] = {}

    def best_of(policies: list[Policy]) -> Policy:
        for policy in policies:
            if policy not in scores and len(scores) < MOST_POLICIES:
                scores[policy] = score(policy)
        return max(scores, key=scores.__getitem__)

    best, previous = best_of([suited(start, channels) for start in (STANDARD, _COLOUR_KEEPING)]), None
    while best != previous:
        previous = best
        for op in dict.fromkeys([*_COMMON_OPS, *_searched_ops()]):
            if channels in OPS[op].channels:
                best = best_of([without(best, op), *(with_term(best, term) for term in _levels(op))])
        if any(op.name == "gray" for op in best.ops):
            # Mild jitter can do the work of gray and keep the colour, but neither half of that swap gains alone.
            best = best_of([with_term(without(best, "gray"), term) for term in _levels("jitter")[:2]])
    return best


def every_op(channels: int) -> Policy:
    """Each at a setting that the search tries."""
    terms = ["crop(scale=0.2)" if op == "crop" else op for op in _searched_ops()]
    return suited(Policy.parse("+".join(terms)), channels)
