"""Groups of images as what is labelled and answered: a patient, a slide, a clip or a volume."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.evidence import UNRECORDED, EvidenceInfo, known_ways
from augwise.classifiers.pooling import (
    MEAN,
    TELLING_SHARES,
    GroupEvidence,
    Pooling,
    Rule,
    calibrated_losses,
    calibration,
    held_out_logits,
    members_of,
)
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import Target, classes_among, differ, labelled_rows, link_of, target_for
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.classifiers.witnesses import choose_rule, with_highest, with_witnesses
from augwise.data.imageset import Findings, Labels, evenly_spaced
from augwise.prediction.fitting import Embedded, Fitted, fit

_FEWEST_GROUPS = 6  # with labels: fewer can neither choose a rule nor say how well it does
_FEWEST_IMAGES = 4  # in the typical group, for a few of them to be told from the rest
_MOST_CLASSES = 12  # each is tried as the background
_MOST_COMPARED = 200  # groups, on which the rule is chosen
_MOST_COMPARED_IMAGES = 10_000
_MOST_STORED = 1000  # groups


@dataclass(frozen=True)
class GroupLabels:
    """What the labels of some images say of their groups."""

    target: Target
    named: np.ndarray  # [image]: its group's number
    rows: np.ndarray  # the labelled images
    truth: Tensor  # [row]

    @cached_property
    def members(self) -> list[np.ndarray]:
        """Of each group that has labels, as places in `rows`."""
        return members_of(self.named[self.rows]) if len(self.rows) else []

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.unique(self.named[self.rows])

    @cached_property
    def whole(self) -> np.ndarray:
        """[group]: all its images have a label."""
        return np.bincount(self.named)[self.numbers] == list(map(len, self.members))

    @cached_property
    def mixed(self) -> np.ndarray:
        """[group]: they differ."""
        return np.array([differ(self.truth[own]) for own in self.members], bool)

    @cached_property
    def of_groups(self) -> GroupLabels | None:
        """Those that may have been given to whole groups. Beside labels of images, one class alone was not."""
        places = np.flatnonzero(np.isin(self.named[self.rows], self.numbers[self.whole & ~self.mixed]))
        if not len(places) or not (len(places) == len(self.rows) or differ(self.truth[places])):
            return None
        return replace(self, rows=self.rows[places], truth=self.truth[places])

    @cached_property
    def usual_rule(self) -> Rule:
        """Where labels differ as a lesion's slices do from the others, a group is what any of its images shows."""
        if link_of(self.target) or not self.mixed.any():
            return MEAN
        if not self.target.exclusive:
            return Rule(TELLING_SHARES[0])
        background = int(self.truth.mode().values)
        shown = [set(self.truth[self.members[group]].tolist()) for group in np.flatnonzero(self.mixed)]
        like_lesions = np.mean([len(own) == 2 and background in own for own in shown]) > 0.5
        return Rule(TELLING_SHARES[0], background) if like_lesions else MEAN

    def known(self, rule: Rule) -> dict[int, Tensor]:
        """By place in `members`, the truth of each group whose labels settle it."""
        background = rule.background
        settled = self.whole | (rule.share == 1 and not self.mixed.any())
        found = {group: self._of_all(group, background) for group in np.flatnonzero(settled).tolist()}
        if self.target.exclusive and background is None and self.mixed.mean() > 0.5:
            return {}  # sites or scenes, whose few pure ones are no fair sample
        return {group: truth for group, truth in found.items() if truth is not None}

    def _of_all(self, group: int, background: int | None) -> Tensor | None:
        """The mean of numbers, the highest grade, every finding, or the one class beside the background."""
        truth = self.truth[self.members[group]]
        if not self.mixed[group]:
            return truth[0]
        if not self.target.exclusive:
            return truth.mean() if self.target.task == "number" else truth.amax(dim=0)
        shown = [code for code in truth.unique() if code != background]
        return shown[0] if len(shown) == 1 else None


class _Learnt(NamedTuple):
    """The labels for the images, where those of their groups hold for only a few."""

    rule: Rule
    labels: Labels | Findings


def fit_with_groups(
    embedded: Embedded,
    labels: Labels | Findings | None,
    groups: Labels | None,
    prior: Classifier | None = None,
    **options: Any,
) -> Fitted:
    """As `fit`, and the classifier also knows how to answer for one of the `groups`."""
    old = prior.info.pooling if prior else None
    rows = labelled_rows(labels, without=embedded.test)
    if groups is None or labels is None or not len(rows):
        fitted = fit(embedded, labels, prior, **options)
        return _with_pooling(fitted, old and _carried_over(old, fitted))

    target = target_for(labels, rows, prior.target if prior else None)
    classes = list(dict.fromkeys([*(prior.info.classes if prior else []), *classes_among(labels, rows)]))
    given = GroupLabels(target, groups.group_ids(), rows, target.truth(labels, rows, classes))
    learnt = None if link_of(target) else _witnesses(embedded, given, classes, prior)
    if learnt is None:
        fitted = fit(embedded, labels, prior, **options)
    else:
        fitted = fit(
            embedded, learnt.labels, prior, relabel=partial(with_witnesses, embedded.metric, learnt.rule), **options
        )

    chosen_by = options.get("chosen_by")
    start = Pooling(rule=learnt.rule if learnt else given.usual_rule, from_witnesses=learnt is not None)
    if old is None or not old.bias:
        return _with_pooling(fitted, _validated(old if old and old.from_witnesses else start, fitted, given, chosen_by))
    # At the old site, the old calibration rests on more groups than a few new ones.
    stays = fitted.update is not None and not (fitted.update.new_site or fitted.update.added)
    return _with_pooling(fitted, _validated(_carried_over(old, fitted), fitted, given, chosen_by, calibrate=not stays))


def _witnesses(embedded: Embedded, every: GroupLabels, classes: list[str], prior: Classifier | None) -> _Learnt | None:
    """None if all of a group's images show its class. A saved classifier finds the witnesses for its update."""
    if (given := every.of_groups) is None:
        return None
    rows, metric = given.rows, embedded.metric
    sizes = list(map(len, given.members))
    if prior is None:
        may_choose = len(sizes) >= _FEWEST_GROUPS and np.median(sizes) >= _FEWEST_IMAGES and differ(given.truth)
        if not may_choose or len(classes) > _MOST_CLASSES:
            return None
    elif prior.info.pooling is None or not prior.info.pooling.from_witnesses:
        return None
    assert embedded.groups is not None
    unit = metric.unit_rows(embedded.features, rows)
    training = TrainingSet(
        unit, given.truth, len(classes), embedded.groups[rows], Views.none(unit.shape[1]), given.target
    )

    logits = torch.zeros(len(rows), len(classes))
    if prior and prior.info.pooling:
        rule = prior.info.pooling.rule
        logits[:, : len(prior.info.classes)] = prior.logits(embedded.features[rows])
        training = with_highest(training, given.members, rule, logits)
        if len(classes) > len(prior.info.classes):
            training = with_witnesses(metric, rule, training)
    else:
        some = [given.members[group] for group in evenly_spaced(np.arange(len(sizes)), _MOST_COMPARED)]
        places = evenly_spaced(np.concatenate(some), _MOST_COMPARED_IMAGES)
        if (rule := choose_rule(metric, training[places], members_of(given.named[rows[places]]))) == MEAN:
            return None
        training = with_witnesses(metric, rule, with_highest(training, given.members, rule, logits))

    names: list[tuple[str, ...] | None] = [None] * len(embedded.features)
    for row, truth in zip([*every.rows, *rows], [*every.truth, *training.targets], strict=True):
        names[row] = given.target.names(truth, classes)
    return _Learnt(rule, given.target.labels_from(names))


def _validated(
    pooling: Pooling, fitted: Fitted, given: GroupLabels, chosen_by: list[str] | None, calibrate: bool = True
) -> Pooling:
    """On the answers for labelled images whose group was left out. It stays as it is if too few groups have a label."""
    known = given.known(pooling.rule) if fitted.fit.validated else {}
    is_held_out = np.isin(given.rows, fitted.fit.held_out_rows)
    held_out = {group: given.rows[given.members[group][is_held_out[given.members[group]]]] for group in known}
    chosen = evenly_spaced(np.array([group for group in known if len(held_out[group])], np.int64), _MOST_STORED)
    if len(chosen) < _FEWEST_GROUPS or not differ(truth := torch.stack([known[group] for group in chosen])):
        return pooling

    target, classes = fitted.classifier.target, fitted.classifier.info.classes
    logits = target.logits_from(fitted.probabilities)
    members = [held_out[group] for group in chosen]
    if calibrate:
        shares = (1, *TELLING_SHARES) if link_of(target) or pooling.rule != MEAN else (1,)
        pooled = {rule: rule.pooled(logits, members) for rule in (pooling.rule._replace(share=each) for each in shares)}
        rule = min(pooled, key=lambda rule: float(calibrated_losses(target, pooled[rule], truth).sum()))
        scale, bias = calibration(target, pooled[rule], truth)
        pooling = pooling.model_copy(update={"rule": rule, "scale": scale, "bias": bias.tolist()})
        left_out = held_out_logits(target, pooled[rule], truth)
    else:
        left_out = pooling.logits(logits, members)

    if link := link_of(target):
        link = link.with_cuts_from(left_out, truth).with_intervals_from(left_out, truth)
    counts = target.members(truth, len(classes)).sum(dim=0).tolist()
    labelled = set(given.numbers.tolist())
    others = [own for own in members_of(given.named) if given.named[own[0]] not in labelled][:_MOST_STORED]
    evidence = GroupEvidence(
        info=EvidenceInfo(
            task=target.task, link=link, classes=classes, labels=counts, folds=fitted.fit.held_out.info.folds
        ),
        logits=left_out.tolist(),
        truth=truth.tolist(),
        chosen_by=known_ways(np.array([chosen_by[own[0]] if chosen_by else UNRECORDED for own in members])).tolist(),
        pool=pooling.logits(logits, others).tolist() if others else [],
        partly_labelled=not given.whole[chosen].all(),
    )
    return pooling.model_copy(update={"evidence": evidence})


def _carried_over(old: Pooling, fitted: Fitted) -> Pooling:
    """Its figures were of the old weights, and hold only while those stay."""
    unchanged = fitted.update and not fitted.update.labels and not fitted.update.new_site
    return old if unchanged else old.model_copy(update={"evidence": None})


def _with_pooling(fitted: Fitted, pooling: Pooling | None) -> Fitted:
    classifier = fitted.classifier
    return replace(fitted, classifier=classifier.with_info(classifier.info.model_copy(update={"pooling": pooling})))
