"""Fit, cross-validate and calibrate a classifier, on features and labels alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import pad

from augwise.classifiers.intervals import Estimate
from augwise.classifiers.linear import LinearProbe
from augwise.data.imageset import Findings, Labels, evenly_spaced
from augwise.embeddings import chunks
from augwise.evaluation.cross_validation import Folded
from augwise.evaluation.multilabel import MultilabelScores, multilabel_scores, strata
from augwise.prediction.expectation import (
    GRID,
    Evidence,
    Expected,
    answers_of,
    are_right,
    beside_known,
    expect,
    expected_accuracy,
    probabilities_of,
)
from augwise.prediction.probe import Examples, choose_blend, labelled_rows
from augwise.prediction.results import Band, Validation
from augwise.prediction.space import Space

_MOST_CROSS_VALIDATED, _MOST_REPEATED, _REPEATS = 20_000, 200, 3
_MOST_EXPECTED, _FEWEST_COMPARED = 10_000, 100
_BAND_EDGES = (0.0, 0.5, 0.7, 0.9, 0.97, 1.0)
# A label is doubted if another answer is this many times as likely.
_ODDS = 3.0


@dataclass(frozen=True)
class Fit:
    """A classifier of `features`, which cover every image, labelled or not."""

    features: Tensor
    examples: Examples
    probe: LinearProbe  # for features that `examples.space` has prepared
    rows: np.ndarray  # the cross-validated images
    validated: Examples  # the same images
    folded: Folded  # with their calibrated logits, from probes that saw nothing of their group
    evidence: Evidence
    expected: Expected  # on the images that have no label, or if there are none, on more images like these
    temperature: float
    unlabelled: Tensor  # a sample of the images that have no label, prepared as the examples are

    @classmethod
    def of(
        cls,
        space: Space,
        features: Tensor,
        labels: Labels | Findings,
        chosen_by: Sequence[str] | None = None,
        group_ids: np.ndarray | None = None,
        test: np.ndarray | None = None,
        repeats: int = _REPEATS,
    ) -> Fit | None:
        """On every label outside `test`. None until they tell two classes apart, in two groups."""
        learnt = labelled_rows(labels, test)
        examples = Examples.of(space, features, labels, learnt, group_ids)
        if examples is None or not examples.can_be_validated:
            return None
        how = np.array([""] * len(features) if chosen_by is None else chosen_by, dtype=object)
        # A grid echoes the classifier that filled it, so its labels would give the held-out ones away.
        in_grid = how[learnt] == GRID
        if in_grid.any() and not examples[np.flatnonzero(~in_grid)].can_be_validated:
            in_grid[:] = False
        places = evenly_spaced(np.flatnonzero(~in_grid), _MOST_CROSS_VALIDATED)
        validated, rows = examples if len(places) == len(learnt) else examples[places], learnt[places]
        folded, blend = _cross_validate(validated, examples.suits_logistic, repeats)
        evidence = Evidence(folded.logits, validated.targets, examples.names, how[rows].tolist(), validated.group_ids)
        probe = examples.blended(blend, examples.suits_logistic)

        unlabelled = np.setdiff1d(np.arange(len(features)), labelled_rows(labels))
        unit = space.unit(features[evenly_spaced(unlabelled, _MOST_EXPECTED)])
        if in_grid.any() and len(unlabelled):
            without_grid = validated.blended(blend, examples.suits_logistic)
            confirmed = examples[np.flatnonzero(in_grid)]
            both = space.unit(features[evenly_spaced(np.union1d(unlabelled, learnt[in_grid]), _MOST_EXPECTED)])
            hits = are_right(without_grid.logits(confirmed.unit), confirmed.targets)
            accuracy = beside_known(expected_accuracy(evidence, without_grid.logits(both)), hits, len(unlabelled))
        else:
            accuracy = expected_accuracy(evidence, probe.logits(unit))
        unsettled = _unsettled(examples, unit if len(unit) >= _FEWEST_COMPARED else validated.unit)
        expected, temperature = expect(evidence, probe.logits(unit), accuracy, unsettled)
        expected.labels = dict(zip(examples.names, examples.counts.tolist(), strict=True))
        return cls(features, examples, probe, rows, validated, folded, evidence, expected, temperature, unit)

    @property
    def classes(self) -> list[str]:
        """Those that have a label."""
        return self.examples.names

    def logits(self, features: Tensor) -> Tensor:
        return self.probe.logits(self.examples.space.unit(features)) / self.temperature

    @cached_property
    def probabilities(self) -> Tensor:
        """[image, class]. A fitted image would only be told its own label, so it has those from cross-validation."""
        found = chunks.empty(len(self.features), len(self.classes))
        for chunk, part in zip(found.split(chunks.ROWS), self.features.split(chunks.ROWS), strict=True):
            chunk.copy_(probabilities_of(self.logits(part), self.examples.multilabel))
        found[self.rows] = self.evidence.held_out.mean(dim=1)
        return found

    @cached_property
    def doubted(self) -> list[int]:
        """The images whose label is likely wrong, the least believable first."""
        held_out, targets = self.evidence.held_out.mean(dim=1), self.validated.targets
        if self.examples.multilabel:
            given = torch.where(targets, held_out, 1 - held_out)[:, self.validated.counts > 1]
            given = pad(given, (0, 1), value=1).amin(dim=1)
            best = 1 - given
        else:
            given, best = held_out.gather(1, targets[:, None])[:, 0], held_out.amax(dim=1)
        ranking = (given - best).argsort(stable=True)
        return self.rows[ranking[((best > _ODDS * given) & _judged(self.validated))[ranking]].numpy()].tolist()

    @property
    def unvalidated_classes(self) -> list[str]:
        """Those with one labelled image or group."""
        lonely = self.validated.targets[~_judged(self.validated)]
        return [self.classes[code] for code in lonely.unique()] if len(lonely) else []

    def validation(self) -> Validation:
        multilabel, space, validated = self.examples.multilabel, self.examples.space, self.validated
        weights = {name: weight for (name, _), weight in zip(space.parts, self.examples.part_weights, strict=True)}
        found = Validation(expected=self.expected, calibration=self._bands())
        if multilabel:
            found.task = "multilabel"
            found.multilabel = multilabel_scores(
                self.folded.logits, validated.targets, self.classes, validated.group_ids
            )
        else:
            found.cross_validation = self.folded.summary(["linear"])
        found.part_weights = weights if len(weights) > 1 else None
        return found

    def _bands(self) -> list[Band]:
        confidence, right = self.evidence.answers
        places = torch.bucketize(confidence, torch.tensor(_BAND_EDGES[1:-1]))
        return [
            Band(
                low=_BAND_EDGES[place],
                high=_BAND_EDGES[place + 1],
                images=int((inside := places == place).sum()) / confidence.shape[1],
                confidence=float(confidence[inside].mean()),
                accuracy=float(right[inside].double().mean()),
            )
            for place in places.unique().tolist()
        ]

    def score(
        self, labels: Labels | Findings, test: np.ndarray, group_ids: np.ndarray | None
    ) -> tuple[Estimate | None, MultilabelScores | None]:
        """The accuracy on the labelled images of `test`, and for a multi-label task each finding's scores."""
        if not len(test := np.intersect1d(test, labelled_rows(labels))):
            return None, None
        logits, group_ids = self.logits(self.features[test]), None if group_ids is None else group_ids[test]
        learnt = np.array([labels.classes.index(name) for name in self.classes])
        if isinstance(labels, Labels):
            return Estimate.of(
                torch.from_numpy(learnt[logits.argmax(dim=1).numpy()] == labels.codes[test]), group_ids
            ), None
        present, said = (
            torch.from_numpy(labels.present[test]),
            torch.zeros(len(test), len(labels.classes), dtype=torch.bool),
        )
        said[:, learnt] = logits > 0
        scores = multilabel_scores(logits, present[:, learnt], self.classes, group_ids)
        return Estimate.of((said == present).all(dim=1), group_ids), scores


def _cross_validate(examples: Examples, logistic: bool, repeats: int) -> tuple[Folded, Tensor]:
    """The folds with their calibrated logits, and the blend of the two regressions that gives those."""
    codes = strata(examples.targets) if examples.multilabel else examples.targets
    repeats = repeats if len(examples) <= _MOST_REPEATED else 1
    folded = Folded(examples.unit, codes, examples.group_ids, examples.names, repeats=repeats)
    held_out = folded.held_out(lambda kept: examples[kept].members(logistic)).unflatten(2, (2, -1))
    judged = _judged(examples)
    blend = choose_blend(held_out[judged], examples.targets[judged])
    return replace(folded, given_logits=blend @ held_out), blend


def _unsettled(examples: Examples, unit: Tensor) -> float:
    """The share of these images whose answer would differ with half of the labels."""
    half = examples[np.random.RandomState(0).permutation(len(examples))[::2]]
    first, second = (answers_of(each.ridge.logits(unit), examples.multilabel) for each in (examples, half))
    return float((first != second).view(len(unit), -1).any(dim=1).double().mean())


def _judged(examples: Examples) -> Tensor:
    """[image]: its class has images outside its group, so a probe that never saw it could still be right."""
    if examples.multilabel:
        return torch.ones(len(examples), dtype=torch.bool)
    group_ids = np.arange(len(examples)) if examples.group_ids is None else examples.group_ids
    classes = np.unique(np.stack([examples.targets.numpy(), group_ids]), axis=1)[0]
    return torch.from_numpy(np.bincount(classes) > 1)[examples.targets]


class Measure(BaseModel):
    """In a multi-label task, an image counts as right if all its findings are."""

    cross_validated: Estimate
    test: Estimate | None = None


def measure(
    features: Tensor,
    labels: Labels | Findings,
    *,
    test: np.ndarray | None = None,
    group_ids: np.ndarray | None = None,
    parts: Sequence[tuple[str, int]] = (),
    basis: Tensor | None = None,
) -> Measure | None:
    """The accuracy of `predict`'s classifier on these features. None if the labels do not tell two classes apart.

    `features`, `labels` and `group_ids` cover every image, and the unlabelled ones help. The indices `test` are only
    scored. `parts` are the encoder's, and `basis` is its `recorrelation`.
    """
    test = np.zeros(0, np.int64) if test is None else test
    space = Space(features, np.setdiff1d(np.arange(len(features)), test), group_ids, parts, basis)
    if (fit := Fit.of(space, features, labels, None, group_ids, test)) is None:
        return None
    right = fit.evidence.answers[1]
    return Measure(
        cross_validated=Estimate.of(right, fit.validated.group_ids), test=fit.score(labels, test, group_ids)[0]
    )
