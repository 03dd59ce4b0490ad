"""The one way from embeddings and labels to a classifier. An update is a fit with a prior."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers import number_regression
from augwise.classifiers.changes import harmless_changes
from augwise.classifiers.cross_validation import assign_folds, choose_blend, cross_val_logits, temperature_for
from augwise.classifiers.evidence import SUGGESTED, UNRECORDED, Evidence, EvidenceInfo, known_ways
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.new_site import NewSite, moved_to
from augwise.classifiers.prior import (
    FEWEST_TO_VALIDATE,
    Prior,
    evidence_at_old_site,
    number_evidence_at_old_site,
    spread_of,
)
from augwise.classifiers.regression import USUAL_PENALTY, choose_part_weights, fit_regressions, solve_ridge
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.targets import Number, Target, classes_among, differ, labelled_rows, link_of, target_for
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.imageset import NO_LABEL, Findings, Labels, evenly_spaced
from augwise.embeddings import chunks
from augwise.errors import InputError
from augwise.labels.chosen_by import GRID, RANDOM

_FEWEST_FOR_LOGISTIC = 100  # with fewer labels, logistic regression adds nothing to ridge regression
_LARGEST_LOGISTIC = 2_000_000  # labels times classes: beyond it, logistic regression would take minutes
_MOST_CROSS_VALIDATED = 20_000  # labels: more would hardly narrow an interval
_MOST_EXPECTED = 10_000  # unlabelled images whose confidence is looked at
_FEWEST_COMPARED = 100  # unlabelled images on which two classifiers' answers can be compared
_DOUBTING_ODDS = 3.0  # a label is doubted if another answer is so many times as likely
_MOST_SITES = 20  # more groups than this are patients or parts, which cross-validation covers
_FEWEST_AT_SITE = 10  # labels of the typical site

Learner = Callable[[TrainingSet], LinearProbe]
Relabel = Callable[[TrainingSet], TrainingSet]
Foregone = Mapping[int, Sequence[str]]  # by row, the classes of an answer


class TooFewLabelsError(InputError):
    """The labels do not yet tell two classes apart, in two groups."""


@dataclass(frozen=True)
class Fit:
    """A linear classifier on embeddings that are centred on `mean` and scaled to unit length."""

    classes: list[str]
    probe: LinearProbe
    evidence: Evidence | None  # None if nothing shows how accurate it is
    label_count: int  # that it has learnt from, in this fit and those before
    metric: NeighbourMetric  # of these images
    _data: _Data
    _held_out: Evidence | None  # of the labels of this fit
    _prior: Prior | None = None  # if it stays at that one's site
    validated: bool = True  # the labels of this fit are part of the evidence

    @property
    def target(self) -> Target:
        return self.training.target

    @property
    def training(self) -> TrainingSet:
        return self._data.training

    @property
    def rows(self) -> np.ndarray:
        """The images that it learnt from."""
        return self._data.rows

    @property
    def held_out(self) -> Evidence:
        """The cross-validation of its own labels. A fit without a prior always has one."""
        assert self._held_out is not None
        return self._held_out

    @property
    def held_out_rows(self) -> np.ndarray:
        """The images of `held_out`."""
        return self.rows[self._data.places]

    @property
    def labels_are_random(self) -> bool:
        return bool(np.isin(self._data.chosen_by, (RANDOM, UNRECORDED)).all())

    @property
    def mean(self) -> Tensor:
        return self._data.metric.mean

    @cached_property
    def spread(self) -> Tensor:
        if self._prior is not None and self._prior.spread is not None:
            return self._prior.spread
        return spread_of(self._data.metric.sample)

    def as_prior(self) -> Prior:
        return Prior(self.target, self.classes, self.mean, self.probe, self.spread, self.label_count, self.evidence)

    def logits(self, features: Tensor) -> Tensor:
        return self._data.metric.unit(features) @ self.probe.weight.to(features) + self.probe.bias.to(features)

    def answers(self, features: Tensor) -> Tensor:
        return self.target.answers(self.logits(features))

    @cached_property
    def probabilities(self) -> Tensor:
        """[image, class]. A labelled image would only be told its own label, so it has those of cross-validation."""
        features = self._data.features
        found = chunks.empty(len(features), len(self.classes))
        for chunk, part in zip(found.split(chunks.ROWS), features.split(chunks.ROWS), strict=True):
            chunk.copy_(self.target.probabilities(self.logits(part)))
        if self._held_out is not None:
            found[self.held_out_rows] = self.target.probabilities(self._held_out.logits).mean(dim=1)
        return found

    @cached_property
    def doubted(self) -> list[int]:
        """The images whose label is likely wrong, the least believable first."""
        if self._held_out is None:
            return []
        rows = self.held_out_rows
        given, rival = self.target.support(self.probabilities[rows], self._held_out.truth, self._data.judged)
        ranking = (given - rival).argsort(stable=True)
        return rows[ranking[(rival > _DOUBTING_ODDS * given)[ranking]].numpy()].tolist()

    @property
    def unvalidated(self) -> list[str]:
        """The classes that have one labelled image or group."""
        return self._named((self._data.validated.counts > 0) & ~self._data.judged)

    @property
    def kept(self) -> list[str]:
        """The prior's classes that got no new label."""
        return self._named(self.training.counts == 0)

    @property
    def part_weights(self) -> dict[str, float] | None:
        """Factors on the weights that a joined encoder gives its parts."""
        if len(self.metric.parts) == 1 or self.label_count > len(self.rows):
            return None
        weights = choose_part_weights(self.metric, self.training)
        return {name: weight for (name, _), weight in zip(self.metric.parts, weights, strict=True)}

    def _named(self, chosen: Tensor) -> list[str]:
        return [name for name, is_chosen in zip(self.classes, chosen, strict=True) if is_chosen]


def fit_labels(
    features: Tensor,
    labels: Labels | Findings | None,
    groups: np.ndarray | None = None,
    chosen_by: Sequence[str] | np.ndarray | None = None,
    *,
    views: Views | None = None,
    test: np.ndarray | None = None,
    taught: np.ndarray | None = None,
    foregone: Foregone | None = None,
    metric: NeighbourMetric | None = None,
    sites: Labels | None = None,
    prior: Prior | None = None,
    new_site: bool = False,
    classes: Sequence[str] = (),
    repeats: int = 3,
    relabel: Relabel | None = None,
) -> Fit:
    """`features`, `labels`, `groups`, `chosen_by` and `sites` cover every image, and the unlabelled ones help.

    The rows `test` are not learnt from. With a `prior`, some classes or all may lack labels. At a `new_site`, the
    result is for images like these, and else it stays for images like the prior's. Without a prior, `classes`
    get a column even if no label has them. The encoder was `taught` the labels of some rows, so those validate nothing.
    Without their labels it would have learnt the `foregone` answers, so cross-validation gives them those.
    Labels that were inferred are inferred anew in each fold, by `relabel`.
    """
    rows = labelled_rows(labels, without=test)
    unlabelled = np.setdiff1d(np.arange(len(features)), labelled_rows(labels))
    classes = list(dict.fromkeys([*(prior.classes if prior else classes), *classes_among(labels, rows)]))
    own_groups = None if groups is None else np.unique(groups, return_inverse=True)[1][rows]
    if prior is None:
        require_enough_labels(labels, rows, own_groups)
    target = target_for(labels, rows, prior.target if prior else None)

    metric = centred = metric or NeighbourMetric(features, np.union1d(rows, unlabelled), groups)
    if prior is not None and not new_site:
        centred = NeighbourMetric(features, mean=prior.mean)
        centred = centred.divided_by(prior.length) if prior.length else centred
    elif target.task == "number":
        metric = centred = metric.linear
    views = Views.none(features.shape[1]) if views is None else views.of_rows(rows)
    views = replace(views, features=centred.unit(views.features))
    truth = target.truth(labels, rows, classes)
    training = TrainingSet(centred.unit_rows(features, rows), truth, len(classes), own_groups, views, target)
    if prior is None and isinstance(target, Number):
        training = number_regression.with_best_power(metric, training)
    ways = np.full(len(rows), UNRECORDED) if chosen_by is None else known_ways(np.asarray(chosen_by)[rows])
    learnt = harmless_changes(centred, training) if prior is None else views.names
    is_taught = np.isin(rows, [] if taught is None else taught)
    training = training.under(learnt)
    data = _Data(features, centred, classes, rows, unlabelled, training, views, ways, is_taught, foregone or {})
    found = _fit(data, metric, sites, prior, new_site, repeats, relabel)
    return replace(found, evidence=None, validated=False) if is_taught[data.places].any() else found


def _fit(
    data: _Data,
    metric: NeighbourMetric,
    sites: Labels | None,
    prior: Prior | None,
    new_site: bool,
    repeats: int,
    relabel: Relabel | None,
) -> Fit:
    classes, rows = data.classes, data.rows
    if isinstance(data.training.target, Number):
        return _fit_number(data, metric, prior, new_site, repeats)
    if prior is None:
        with_logistic = len(rows) >= _FEWEST_FOR_LOGISTIC and len(rows) * len(classes) <= _LARGEST_LOGISTIC

        def members(training: TrainingSet) -> LinearProbe:
            return fit_regressions(metric, with_logistic, relabel(training) if relabel else training)

        probe, evidence = _calibrated(members, data, sites, repeats)
        return Fit(classes, probe, evidence, len(rows), metric, data, evidence)
    if new_site:
        return _fit_at_new_site(prior, data, sites, repeats)
    return _fit_at_old_site(prior, data, metric)


def require_enough_labels(labels: Labels | Findings | None, rows: np.ndarray, groups: np.ndarray | None) -> None:
    """`groups` are those of the `rows`."""
    if labels is None or not len(rows):
        raise TooFewLabelsError("There is no label to learn from. Label some images of each class.")
    target, classes = target_for(labels), classes_among(labels, rows)
    if not differ(target.truth(labels, rows, classes)):
        if isinstance(target, Number):
            raise TooFewLabelsError(f"All labelled images have the same {target.task}. Label some that have another.")
        which = f"one class, {classes[0]}" if target.exclusive else "the same findings"
        raise TooFewLabelsError(f"All labelled images have {which}. Label some images of another class.")
    if groups is not None and len(np.unique(groups)) < 2:
        raise TooFewLabelsError(
            "All labelled images are of one group, so the accuracy on another group cannot be known. "
            "Label images of a second group, or go without groups (--group none)."
        )


@dataclass(frozen=True)
class _Data:
    features: Tensor  # of every image
    metric: NeighbourMetric  # it has the classifier's centre
    classes: list[str]
    rows: np.ndarray  # the images of `training`
    unlabelled: np.ndarray
    training: TrainingSet
    views: Views  # those that are not learnt from too
    chosen_by: np.ndarray  # [labelled image]
    taught: np.ndarray  # [labelled image] bool: the encoder has learnt its label
    foregone: Foregone

    @cached_property
    def places(self) -> np.ndarray:
        """In `training`, of those to validate. A batch echoes the classifier that filled it, so it is left out."""
        for places in map(np.flatnonzero, ((self.chosen_by != GRID) & ~self.taught, ~self.taught)):
            if differ(self.training.targets[places]) and len(np.unique(self.training.group_numbers[places])) > 1:
                return evenly_spaced(places, _MOST_CROSS_VALIDATED)
        return evenly_spaced(np.arange(len(self.training)), _MOST_CROSS_VALIDATED)

    @cached_property
    def validated(self) -> TrainingSet:
        return self.training if len(self.places) == len(self.training) else self.training[self.places]

    @cached_property
    def judged(self) -> Tensor:
        """[class]: it occurs in two groups, so a probe that never saw one of them could still be right."""
        groups = torch.from_numpy(self.validated.group_numbers)
        members = self.validated.target.members(self.validated.targets, len(self.classes))
        return torch.tensor([differ(groups[own]) for own in members.T])

    @property
    def can_be_folded(self) -> bool:
        return len(np.unique(self.training.group_numbers)) > 1

    def with_foregone_answers(self, outputs: Tensor, places: np.ndarray) -> Tensor:
        """`outputs` [row, repeat, output] are of one regression or several, for the labelled images at `places`."""
        images, target = self.rows[places], self.training.target
        for row in np.flatnonzero(np.isin(images, list(self.foregone))):
            answer = self.foregone[images[row]]
            if set(answer) <= set(self.classes) and not isinstance(target, Number):  # else the task is another
                marks = torch.tensor([name in answer for name in self.classes])
                outputs[row] = target.giving(outputs[row].unflatten(1, (-1, len(marks))), marks).flatten(1)
        return outputs

    def sample(self, rows: np.ndarray) -> Tensor:
        return self.metric.unit(self.features[evenly_spaced(rows, _MOST_EXPECTED)])


def _fit_at_new_site(prior: Prior, data: _Data, sites: Labels | None, repeats: int) -> Fit:
    training = data.training
    old_answers = prior.target.widened(prior.answers(data.features, data.rows), len(data.classes))
    drawn = np.isin(data.chosen_by, (RANDOM, *SUGGESTED)).any()
    only_mistakes = not drawn and not prior.target.score(old_answers, training.targets).any()
    site = NewSite(prior, data.metric)
    count = site.guess.label_count + len(training)
    # A few labels, those of one class and collected mistakes say nothing of the other images.
    if len(training) < FEWEST_TO_VALIDATE or not differ(training.targets) or only_mistakes:
        return Fit(data.classes, site.guess.amended(training), None, count, data.metric, data, None, validated=False)
    validated = data.can_be_folded and bool(drawn or (data.chosen_by == UNRECORDED).any())
    if not data.can_be_folded:  # one group can calibrate it, but not say how it does on another
        data = replace(data, training=replace(training, groups=None))
    probe, held_out = _calibrated(site.learn, data, sites, repeats)
    unchecked = [name for name, labels in zip(data.classes, training.counts, strict=True) if not labels]
    evidence = held_out.noting(unchecked=unchecked) if validated else None
    return Fit(data.classes, probe, evidence, count, data.metric, data, held_out, validated=validated)


def _fit_at_old_site(prior: Prior, data: _Data, metric: NeighbourMetric) -> Fit:
    """The old calibration rests on more labels, so it stays."""
    training = data.training
    count = prior.label_count + len(training)
    if not len(training):
        return Fit(data.classes, prior.probe, prior.evidence, count, metric, data, None, prior, validated=False)
    if prior.spread is None:
        prior = replace(prior, spread=spread_of(data.metric.sample))
    probe = prior.amended(training)
    held_out = None
    if data.can_be_folded:
        sample = data.sample(data.unlabelled)
        held_out = replace(_cross_validated(prior.amended, data, repeats=1), pool=probe.logits(sample), views=None)
    old_logits = prior.probe.logits(data.validated.unit)
    evidence, validated = evidence_at_old_site(prior, probe, training.counts, held_out, old_logits)
    if evidence is not None and evidence is held_out:
        evidence = evidence.noting(unsettled=_unsettled(data, sample))
    return Fit(data.classes, probe, evidence, count, metric, data, held_out, prior, validated)


def _fit_number(data: _Data, metric: NeighbourMetric, prior: Prior | None, new_site: bool, repeats: int) -> Fit:
    """The three ways to fit, for a number or a grade. Its grades' cuts and its intervals follow from the evidence."""
    training = data.training
    learner: Learner = partial(number_regression.fit_number, metric)
    count = len(training)
    if prior and new_site:
        guess = moved_to(prior, metric)
        learner, count = partial(number_regression.fit_at_new_site, guess), count + FEWEST_TO_VALIDATE
    elif prior:
        prior = replace(prior, spread=spread_of(data.metric.sample)) if prior.spread is None else prior
        learner, count = partial(number_regression.amended, prior), count + prior.label_count
    probe = learner(training)

    held_out = None
    if data.can_be_folded and (not new_site or len(training) >= FEWEST_TO_VALIDATE):
        held_out = _cross_validated(learner, data, repeats if new_site or not prior else 1)
        held_out = replace(held_out, pool=probe.logits(data.sample(data.unlabelled)))
    evidence, validated = held_out, held_out is not None
    if prior and new_site and not np.isin(data.chosen_by, (RANDOM, UNRECORDED, *SUGGESTED)).any():
        evidence, validated = None, False  # picked labels say nothing of the other images
    elif prior and not new_site and len(training):
        evidence, validated = number_evidence_at_old_site(prior, probe, training.counts, held_out)
    elif prior and not new_site:
        evidence = prior.evidence

    link = link_of(training.target)
    assert link is not None
    link = link.model_copy(update={"length": data.metric.length})
    if evidence is not None and len(training):
        outputs, values = evidence.logits[..., 0], evidence.truth
        # A few labels at a new site may lack a grade, which would then never be given.
        if not (prior and new_site) or len(values.unique()) == len(link.grades):
            link = link.with_cuts_from(outputs, values)
        link = link.with_intervals_from(outputs, values)
        evidence = evidence.noting(link=link)
    data = replace(data, training=replace(training, target=Number(link)))
    return Fit(data.classes, probe, evidence, count, metric, data, held_out, None if new_site else prior, validated)


def _cross_validated(learner: Learner, data: _Data, repeats: int) -> Evidence:
    training, views = data.validated, data.views.of_rows(data.places)
    assignments = assign_folds(training.strata, training.groups, repeats)
    # Every fold learns from the labels that the encoder was taught, as the classifier itself does.
    taught = evenly_spaced(np.setdiff1d(np.flatnonzero(data.taught), data.places), _MOST_CROSS_VALIDATED)
    learnt_from = data.training[np.concatenate([data.places, taught])] if len(taught) else training
    with_taught = np.pad(assignments, ((0, 0), (0, len(taught))), constant_values=-1)
    logits, view_logits = cross_val_logits(learner, learnt_from, views, with_taught)
    logits = data.with_foregone_answers(logits[: len(training)], data.places)
    view_logits = data.with_foregone_answers(view_logits, data.places[views.rows])
    info = EvidenceInfo(
        task=training.target.task,
        link=link_of(training.target),
        classes=data.classes,
        labels=data.training.counts.tolist(),
        folds=len(np.unique(assignments)),
        changes=views.names,
        learnt=data.training.views.names,
    )
    scored = replace(views, features=view_logits) if len(views) else None
    return Evidence(info, logits, training.targets, data.chosen_by[data.places], training.groups, logits[:0, 0], scored)


def _calibrated(members: Learner, data: _Data, sites: Labels | None, repeats: int) -> tuple[LinearProbe, Evidence]:
    """`members` gives the outputs of some regressions side by side. Cross-validation says how to blend them."""
    target, classes = data.training.target, len(data.classes)
    evidence = _cross_validated(members, data, repeats)
    judged = ~(evidence.marks & ~data.judged).any(dim=1)
    blend = choose_blend(target, evidence.logits[judged].unflatten(2, (-1, classes)), evidence.marks[judged])

    def blended(outputs: Tensor) -> Tensor:
        return blend @ outputs.unflatten(-1, (-1, classes))

    def learner(training: TrainingSet) -> LinearProbe:
        found = members(training)
        return LinearProbe(blended(found.weight), blended(found.bias))

    probe = learner(data.training)
    sample = data.sample(data.unlabelled)
    evidence = replace(evidence.mapped(blended), pool=probe.logits(sample))
    evidence = _with_sites(evidence, learner, data, sites)
    evidence = evidence.noting(
        unsettled=_unsettled(data, sample),
        allowance=_allowance_for_batches(evidence, learner, data),
    )
    # Suggested labels are hard cases, so they calibrate badly. The confidence is made to agree with the estimate.
    if not len(sample) or evidence.random.all():
        return probe, evidence
    temperature = temperature_for(target, evidence.pool, Outcomes(evidence).accuracy.accuracy)
    tempered = evidence.mapped(lambda logits: logits / temperature).noting(temperature=temperature)
    return LinearProbe(probe.weight / temperature, probe.bias / temperature), tempered


def _allowance_for_batches(evidence: Evidence, learner: Learner, data: _Data) -> tuple[float, ...]:
    """Batches took the easy images out of the unlabelled ones. So estimate for both, and take the batches off."""
    others = len(data.unlabelled)
    in_batches = np.setdiff1d(np.flatnonzero(~data.taught), data.places)
    if not others or not len(in_batches) or len(data.places) == _MOST_CROSS_VALIDATED:
        return (0, 0, 0)
    confirmed, probe, outcomes = data.training[in_batches], learner(data.validated), Outcomes(evidence)
    both = outcomes.accuracy_of(probe.logits(data.sample(np.union1d(data.unlabelled, data.rows[in_batches]))))
    right = int(outcomes.are_right(probe.logits(confirmed.unit)[:, None], confirmed.targets).sum())
    alone = (np.array(both) * (others + len(confirmed)) - right) / others
    return tuple((alone - outcomes.accuracy).tolist())


def _unsettled(data: _Data, unit: Tensor) -> float:
    """The share of these images whose answer would differ with half of the labels."""
    unit = unit if len(unit) >= _FEWEST_COMPARED else data.training.unit[:_MOST_EXPECTED]
    everything, target = data.training.under([]), data.training.target
    half = everything[np.random.RandomState(0).permutation(len(everything))[::2]]
    mapping = data.metric.maps(data.metric.given_weights)[0]
    answers = [target.answers(solve_ridge(each, mapping, USUAL_PENALTY).logits(unit)) for each in (everything, half)]
    return 1 - float(target.score(*answers).double().mean())


def _with_sites(evidence: Evidence, learner: Learner, data: _Data, sites: Labels | None) -> Evidence:
    """Where the groups are few and large, each is answered by a classifier of the others' labels."""
    if sites is None:
        return evidence
    site_of = sites.codes[data.rows]
    validated = site_of[data.places]
    numbers, sizes = np.unique(validated[validated != NO_LABEL], return_counts=True)
    if not 2 <= len(numbers) <= _MOST_SITES or np.median(sizes) < _FEWEST_AT_SITE:
        return evidence
    logits = torch.zeros(len(evidence), len(data.classes))
    for site in numbers:
        probe = learner(data.training[np.flatnonzero(site_of != site)])
        logits[validated == site] = probe.logits(data.validated.unit[validated == site])
    return replace(evidence, sites=validated, site_logits=logits)
