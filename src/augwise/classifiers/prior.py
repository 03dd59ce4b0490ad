"""What a saved classifier knows, how new labels change it, and what is then known of its accuracy.

Stand-ins take the place of the old images: points that spread as they did, and that get the logits which they got.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from augwise.classifiers.evidence import SUGGESTED, UNRECORDED, Evidence
from augwise.classifiers.linear import LinearProbe, minimise
from augwise.classifiers.metric import centred
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.targets import Target, classes_among, differ, labelled_rows, link_of
from augwise.classifiers.training_set import TrainingSet, with_constant
from augwise.data.imageset import Findings, Labels, evenly_spaced
from augwise.embeddings import chunks
from augwise.labels.chosen_by import RANDOM
from augwise.numerics import leading_axes, ridge

FEWEST_TO_VALIDATE = 10  # fewer labels cannot say how accurate a classifier is
# The spread keeps this many axes at most, and has this many images for each, so that no axis is one image's own.
_MOST_AXES = 64
_IMAGES_PER_AXIS = 4
_FEWEST_STAND_INS = 1000
_STAND_INS_PER_CLASS = 5
_WEIGHT_VARIANCE = 100.0  # of the change in a weight, before any label is seen

_FEWEST_FOR_SITE = 30  # fewer images cannot describe a site. They are taken as additions to the old one.
_MOST_TO_FIND_NEW = 2000  # labels from which new classes are recognised among the unlabelled images
_UNLIKE = 3.0  # standard errors by which labels may differ from the old images, and still be a random sample of them


@dataclass(frozen=True)
class Prior:
    target: Target
    classes: list[str]
    mean: Tensor
    probe: LinearProbe  # on embeddings that are centred on `mean` and of unit length
    spread: Tensor | None  # see `spread_of`
    label_count: int
    evidence: Evidence | None = None

    @property
    def length(self) -> float | None:
        """See `NeighbourMetric.linear`."""
        link = link_of(self.target)
        return link.length if link else None

    def logits(self, features: Tensor) -> Tensor:
        return self.probe.logits(centred(features, self.mean, self.length))

    def answers(self, features: Tensor, rows: np.ndarray) -> Tensor:
        parts = torch.from_numpy(rows).split(chunks.ROWS)
        return torch.cat([self.target.answers(self.logits(features[part])) for part in parts])

    def widened(self, class_count: int) -> LinearProbe:
        """Further classes start from the weights of no class at all."""
        added = (0, class_count - len(self.classes))
        return LinearProbe(pad(self.probe.weight, added), pad(self.probe.bias, added))

    def stand_ins(self, logits: Tensor, seed: int) -> Tensor:
        """[image, feature]: draws from a Gaussian of the old `spread`, each on condition that it has these `logits`."""
        draws = self._draws(len(logits), seed)
        return draws + (logits - self.probe.logits(draws)) @ self._from_logits

    def _draws(self, count: int, seed: int) -> Tensor:
        spread = torch.zeros(0, len(self.mean)) if self.spread is None else self.spread
        random = torch.Generator().manual_seed(seed)
        axes, features = spread.shape
        rest = ((1 - spread.square().sum()).clamp(min=0) / features).sqrt()
        return torch.randn(count, axes, generator=random) @ spread + rest * torch.randn(
            count, features, generator=random
        )

    @property
    def _enough(self) -> int:
        return max(_FEWEST_STAND_INS, _STAND_INS_PER_CLASS * len(self.classes))

    @cached_property
    def _from_logits(self) -> Tensor:
        """[class, feature]: how the images differ that differ in a logit."""
        draws = self._draws(self._enough, seed=0)
        logits = draws @ self.probe.weight
        return ridge(logits, draws, 1e-2 * logits.square().sum(dim=0).mean().clamp(min=1e-6))

    @cached_property
    def rehearsed(self) -> tuple[Tensor, Tensor]:
        """Stand-ins, and the probabilities that they must keep."""
        if self.evidence is None:
            points = self._draws(self._enough, seed=1)
        else:
            known = torch.cat([self.evidence.logits[:, 0], self.evidence.pool])
            points = self.stand_ins(known[np.linspace(0, len(known) - 1, self._enough).round().astype(int)], seed=1)
        return points, self.target.probabilities(self.probe.logits(points))

    def amended(self, training: TrainingSet) -> LinearProbe:
        """For the same site: logistic regression on the labels, and on stand-ins that weigh as the old ones did."""
        target, old = self.target, self.widened(training.class_count)
        if not len(training):
            return old
        unit, rows, weights = training.with_views()
        stand_ins, kept = self.rehearsed
        # However many labels one class brings, each of the old classes weighs as much.
        old_weight = max(self.label_count, len(self.classes) * int(training.counts.max()) - len(training))
        # However few labels a new class brings, it weighs as much as an old one.
        added = training.marks(rows)[:, len(self.classes) :]
        boost = old_weight / len(self.classes) / training.counts[len(self.classes) :].clamp(min=1)
        weights = weights * pad(added * boost, (0, 1), value=1).amax(dim=1)
        points = torch.cat([unit, stand_ins])
        aims = torch.cat([training.marks(rows), pad(kept, (0, training.class_count - len(self.classes)))])
        weights = torch.cat([weights, torch.full((len(stand_ins),), old_weight / len(stand_ins))])
        weights, penalty = weights / weights.sum(), 1 / (_WEIGHT_VARIANCE * weights.sum())
        before, points = old.logits(points), with_constant(points)

        def loss_and_gradient(change: Tensor) -> tuple[Tensor, Tensor]:
            logits = before + points @ change.T
            errors = weights[:, None] * (target.probabilities(logits) - aims)
            loss = weights @ target.loss(logits, aims) + penalty / 2 * change.square().sum()
            return loss, errors.T @ points + penalty * change

        curvature = weights @ points.square() / training.class_count + penalty
        change = minimise(loss_and_gradient, curvature.rsqrt().expand(training.class_count, -1))
        return LinearProbe(old.weight + change[:, :-1].T, old.bias + change[:, -1])


def spread_of(unit: Tensor) -> Tensor:
    """[axis, feature]: the main axes of embeddings of unit length, each as long as their root mean square along it."""
    count = min(_MOST_AXES, len(unit) // _IMAGES_PER_AXIS, unit.shape[1] - 1)
    if count == 0:
        return unit[:0]
    lengths, axes = leading_axes(unit, count)
    return (axes * lengths).T / len(unit) ** 0.5


def rows_to_compare(prior: Prior, features: Tensor, labels: Labels | Findings | None) -> np.ndarray:
    """The images whose drift would show a new site. There are none if the folder cannot stand for a site.

    New classes and collected mistakes differ from the old images wherever they were taken, so they are left out.
    """
    target, known = prior.target, len(prior.classes)
    rows = labelled_rows(labels)
    unlabelled = np.setdiff1d(np.arange(len(features)), rows)
    classes = list(dict.fromkeys([*prior.classes, *classes_among(labels, rows)]))
    truth = target.truth(labels, rows, classes)
    is_old = ~target.members(truth, len(classes))[:, known:].any(dim=1).numpy()
    if labels is not None and len(classes) > known and len(unlabelled):
        few = evenly_spaced(rows, _MOST_TO_FIND_NEW)
        training = TrainingSet.of(normalize(features[few] - prior.mean), labels, few, classes=classes)
        wider = replace(prior, probe=prior.amended(training), classes=classes)
        is_new = target.marks(wider.answers(features, unlabelled), len(classes))[:, known:].any(dim=1)
        unlabelled = unlabelled[~is_new.numpy()]

    varied = int(is_old.sum()) if differ(truth[is_old]) else 0
    if len(unlabelled) + varied < _FEWEST_FOR_SITE:
        return rows[:0]
    right = target.score(target.widened(prior.answers(features, rows), len(classes)), truth)
    return np.union1d(unlabelled, rows[right.numpy()])


def evidence_at_old_site(
    prior: Prior, probe: LinearProbe, counts: Tensor, held_out: Evidence | None, old_logits: Tensor
) -> tuple[Evidence | None, bool]:
    """The old evidence as the new `probe` would answer it, and whether the new labels were fit to join it.

    `counts` [class] are the new labels, and `old_logits` the prior's for those that are `held_out`.
    """
    classes = prior.classes if held_out is None else held_out.classes
    vouched = set(prior.classes) - set(prior.evidence.info.unchecked if prior.evidence else ())
    fresh = [name for name, count in zip(classes, counts, strict=False) if count and name not in vouched]
    is_sample = held_out is not None and _are_a_sample(held_out, prior, old_logits)
    # Without the fresh classes, or from fewer labels, the old evidence would only mislead.
    if held_out is not None and is_sample and (prior.evidence is None or fresh or len(held_out) >= len(prior.evidence)):
        return held_out, True
    if prior.evidence is None or len(classes) < len(counts):
        return None, False

    old = _carried_over(prior, probe, classes, counts)
    if held_out is not None and is_sample:
        pool = held_out.pool if len(held_out.pool) else old.pool
        return replace(_joined(old, held_out, np.arange(len(held_out))), pool=pool), True
    if held_out is not None and fresh:
        return _with_fresh_classes(old, held_out, fresh), False
    return _with_room_for_gain(prior.evidence, old), False


def number_evidence_at_old_site(
    prior: Prior, probe: LinearProbe, counts: Tensor, held_out: Evidence | None
) -> tuple[Evidence | None, bool]:
    """As `evidence_at_old_site`, for a number or a grade. The first labels of a grade always join it."""
    if prior.evidence is None:
        is_sample = held_out is not None and len(held_out) >= FEWEST_TO_VALIDATE and _are_drawn(held_out)
        return held_out if is_sample else None, is_sample
    old = _carried_over(prior, probe, prior.classes, counts)
    if held_out is None:
        return old, False
    if len(held_out) >= FEWEST_TO_VALIDATE and (_are_drawn(held_out) or _are_as_usual(held_out, prior.evidence)):
        if len(held_out) >= len(old) and torch.isin(_grades_in(old), held_out.truth).all():
            return held_out, True
        pool = held_out.pool if len(held_out.pool) else old.pool
        return replace(_joined(old, held_out, np.arange(len(held_out))), pool=pool), True
    fresh = np.flatnonzero(~torch.isin(_grades_in(held_out), old.truth))
    return _joined(old, held_out, fresh) if len(fresh) else old, False


def _grades_in(evidence: Evidence) -> Tensor:
    return evidence.truth if evidence.info.task == "grade" else evidence.truth[:0]


def _are_drawn(held_out: Evidence) -> bool:
    ways = held_out.chosen_by
    return bool(np.isin(ways, (RANDOM, *SUGGESTED)).any() and not (ways == UNRECORDED).any())


def _are_as_usual(held_out: Evidence, old: Evidence) -> bool:
    """Labels without a record count only if their values, and their errors, are like the old ones."""
    if not (held_out.chosen_by == UNRECORDED).any():
        return False
    marks = [old.target.marks(each.truth, 1) for each in (held_out, old)]
    errors = [(each.logits.mean(dim=1) - own).abs() for each, own in zip((held_out, old), marks, strict=True)]
    seen, usual = (torch.cat(pair, dim=1) for pair in zip(marks, errors, strict=True))
    variance = usual.var(dim=0) * (1 / len(seen) + 1 / len(usual))
    return bool(((seen.mean(dim=0) - usual.mean(dim=0)).square() <= _UNLIKE**2 * variance).all())


def _with_room_for_gain(before: Evidence, after: Evidence) -> Evidence:
    """Stand-ins show the harm that labels do, but not the good. Each wrong answer that changed may now be right."""
    old, new = Outcomes(before), Outcomes(after)
    changed = ~before.target.score(old.answers(before.logits), new.answers(after.logits))
    gain = float((changed & ~old.right).double().mean())
    room = (gain / 2, 0, max(0, old.accuracy.high + gain - new.accuracy.high))
    return after.noting(allowance=tuple(np.add(after.info.allowance, room).tolist()))


def _are_a_sample(held_out: Evidence, prior: Prior, old_logits: Tensor) -> bool:
    """Labels without a record count only if their classes, and the old classifier's mistakes, are as usual."""
    if len(held_out) < FEWEST_TO_VALIDATE or not differ(held_out.truth):
        return False
    unrecorded = held_out.chosen_by == UNRECORDED
    if not unrecorded.any():
        return _are_drawn(held_out)
    if prior.evidence is None or held_out.classes != prior.classes:
        return False
    old = Outcomes(prior.evidence)
    right = old.are_right(old_logits[:, None], held_out.truth)
    seen = torch.column_stack([held_out.marks, right])[unrecorded].double().mean(dim=0)
    usual = torch.cat([old.shares, torch.tensor([old.accuracy.accuracy])])
    count, old_count = int(unrecorded.sum()), len(prior.evidence)
    both = (count * seen + old_count * usual) / (count + old_count)
    return bool(((seen - usual).square() <= _UNLIKE**2 * both * (1 - both) * (1 / count + 1 / old_count)).all())


def _carried_over(prior: Prior, probe: LinearProbe, classes: list[str], counts: Tensor) -> Evidence:
    """Each old logit moves as that of a stand-in does. What was tried on changes and sites is of the old weights."""
    old, before = prior.evidence, prior.widened(len(classes))
    assert old is not None
    added = len(classes) - len(prior.classes)

    def moved(logits: Tensor) -> Tensor:
        flat = logits.flatten(0, -2)
        points = prior.stand_ins(flat, seed=2)
        return (pad(flat, (0, added)) + probe.logits(points) - before.logits(points)).unflatten(0, logits.shape[:-1])

    truth = old.target.widened(old.truth, len(classes))
    return Evidence(old.info, moved(old.logits), truth, old.chosen_by, old.groups, moved(old.pool)).noting(
        classes=classes,
        labels=(pad(torch.tensor(old.info.labels), (0, added)) + counts).tolist(),
        changes=[],
        learnt=[],
        carried_over=True,
    )


def _joined(old: Evidence, new: Evidence, rows: np.ndarray) -> Evidence:
    groups = None
    if old.groups is not None or new.groups is not None:
        first, second = (np.arange(len(each)) if each.groups is None else each.groups for each in (old, new))
        groups = np.concatenate([first, first.max() + 1 + second[rows]])
    logits = torch.cat([old.logits, new.logits[rows].expand(-1, old.logits.shape[1], -1)])
    chosen_by = np.concatenate([old.chosen_by, new.chosen_by[rows]])
    return replace(
        old, logits=logits, truth=torch.cat([old.truth, new.truth[rows]]), chosen_by=chosen_by, groups=groups
    )


def _with_fresh_classes(old: Evidence, new: Evidence, fresh: list[str]) -> Evidence | None:
    """These have their first labels. Nothing says how common they are, so each is taken to have an even share."""
    rows = np.flatnonzero(new.marks[:, torch.from_numpy(np.isin(new.classes, fresh))].any(dim=1))
    if not len(rows):
        return None
    old = old.noting(unchecked=[name for name in old.info.unchecked if name not in fresh])
    groups = None if new.groups is None else new.groups[rows]
    own = Evidence(new.info, new.logits[rows], new.truth[rows], new.chosen_by[rows], groups, new.pool[:0])
    share = len(fresh) / len(new.classes)
    parts = np.array([Outcomes(old).accuracy, Outcomes(own).accuracy]) * [[1 - share], [share]]
    _, below, above = np.linalg.norm(parts - parts[:, :1], axis=0)
    both = parts[:, 0].sum() + np.array([0, -below, above])

    repeated = np.resize(rows, round(len(old.pool) * share / (1 - share)))
    joined = replace(_joined(old, new, rows), pool=torch.cat([old.pool, new.logits[repeated, 0]]))
    joined = joined.noting(added=[*old.info.added, *fresh], allowance=(0, 0, 0))
    return joined.noting(allowance=tuple((both - Outcomes(joined).accuracy).tolist()))
