"""The one classifier that every verb fits, as a scikit-learn estimator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from augwise.classifiers.calibration import choose_blend, temperature_for
from augwise.classifiers.conventions import ScikitLearnClassifier, as_features, as_labels
from augwise.classifiers.cross_validation import OutOfFold, assign_folds, can_be_judged, cross_val_logits
from augwise.classifiers.expectation import Interval, automatic_shares, expect, expected_accuracy
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.regression import USUAL_PENALTY, choose_part_weights, fit_logistic, fit_ridge, solve_ridge
from augwise.classifiers.results import Validation
from augwise.classifiers.robustness import harmless_changes, score_changes
from augwise.classifiers.targets import (
    answers_of,
    are_right,
    classes_among,
    differ,
    labelled_rows,
    probabilities_of,
    targets_of,
)
from augwise.classifiers.thresholds import ErrorRates, decide
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.imageset import Findings, Labels, evenly_spaced
from augwise.embeddings import chunks
from augwise.errors import InputError
from augwise.labels.chosen_by import GRID, RANDOM

_FEWEST_FOR_LOGISTIC = 100  # with fewer labels, logistic regression adds nothing to ridge regression
_LARGEST_LOGISTIC = 2_000_000  # labels times classes: beyond it, logistic regression would take minutes
_MOST_CROSS_VALIDATED = 20_000  # labels: more would hardly narrow an interval
_MOST_EXPECTED = 10_000  # unlabelled images whose confidence is looked at
_FEWEST_COMPARED = 100  # unlabelled images on which two classifiers' answers can be compared
_DOUBTING_ODDS = 3.0  # a label is doubted if another answer is so many times as likely


class TooFewLabelsError(InputError):
    """The labels do not yet tell two classes apart, in two groups."""


class FewLabelClassifier(ScikitLearnClassifier):
    """The classifier that `predict` fits, for embeddings of your own. It follows scikit-learn's conventions.

    It is linear, learns from the unlabelled rows too, and has no setting to tune. Its probabilities are calibrated
    by cross-validation.

    Parameters
    ----------
    repeats : int
        How often the five folds are drawn, where there are under 100 labels.

    Attributes
    ----------
    classes_ : array [class]
        The class of each column of `predict_proba`.
    expected_ : Expected
        The `accuracy` to expect on the unlabelled rows, its interval from `low` to `high`, and each class's `recall`.
    label_distributions_ : array [row, class]
        The probabilities of the rows that it was fitted on. Those of a labelled row are cross-validated.
    doubted_ : list of int
        The rows whose label is likely wrong, the least believable first.

    Examples
    --------
    >>> embeddings = torch.randn(200, 16).numpy()
    >>> labels = (embeddings[:, 0] > 0).astype(int)
    >>> labels[40:] = -1
    >>> classifier = augwise.FewLabelClassifier().fit(embeddings, labels)
    >>> print(classifier.predict(embeddings[40:]), classifier.expected_.accuracy)
    """

    def __init__(self, repeats: int = 3) -> None:
        self.repeats = repeats

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike | Labels | Findings,
        groups: ArrayLike | None = None,
        chosen_by: Sequence[str] | None = None,
        *,
        views: Views | None = None,
        test: np.ndarray | None = None,
        metric: NeighbourMetric | None = None,
    ) -> Self:
        """Learn from the embeddings `X` [row, feature] and the labels `y`, in which -1 means none.

        For several findings per row, `y` is [row, finding] of 0 and 1, with a row of -1 for no label. `groups` names
        each row's patient or site, and `chosen_by` is that column of `suggest`'s table.

        The verbs also give `views` of the labelled rows, the `test` rows that must not be learnt from, and a `metric`
        that they have learnt from the same embeddings.
        """
        features = as_features(self, X, fitting=True)
        labels, values = as_labels(y, len(features))
        group_ids = None if groups is None else np.unique(_per_row(groups, features, "groups"), return_inverse=True)[1]
        ways = np.full(len(features), "") if chosen_by is None else _per_row(chosen_by, features, "chosen_by")
        rows = labelled_rows(labels, without=test)
        unlabelled = np.setdiff1d(np.arange(len(features)), labelled_rows(labels))

        names = self._classes_for(labels, rows) if values is None else list(labels.classes)
        targets = targets_of(labels, rows, names)
        labelled_groups = None if group_ids is None else group_ids[rows]
        require_enough_labels(targets, names, labelled_groups)
        self.classes_ = np.array(names, dtype=object) if values is None else values
        self.multilabel_ = isinstance(labels, Findings)
        self.labelled_rows_ = rows
        self.labels_are_random_ = bool(np.isin(ways[rows], ("", RANDOM)).all())
        self.metric_ = metric or NeighbourMetric(features, np.union1d(rows, unlabelled), group_ids)

        views = Views.none(features.shape[1]) if views is None else views.of_rows(rows)
        views = replace(views, features=self.metric_.unit(views.features))
        training = TrainingSet(self.metric_.unit_rows(features, rows), targets, len(names), labelled_groups, views)
        learnt_changes = harmless_changes(self.metric_, training)
        self._with_logistic = len(rows) >= _FEWEST_FOR_LOGISTIC and len(rows) * len(names) <= _LARGEST_LOGISTIC

        # Cross-validation calibrates the regressions, which are then fitted on all labels.
        places = _places_to_validate(training, ways[rows])
        validated = training if len(places) == len(rows) else training[places]
        assignments = assign_folds(validated.targets, validated.groups, self.repeats)
        members, view_members = cross_val_logits(
            self._fit_members, validated.under(learnt_changes), validated.views, assignments
        )
        judged = can_be_judged(validated)
        self._blend = self._choose_blend(members[judged].unflatten(2, (-1, len(names))), validated.targets[judged])
        self.out_of_fold_ = OutOfFold(
            rows=rows[places],
            logits=self._blended(members),
            targets=validated.targets,
            classes=names,
            groups=validated.groups,
            assignments=assignments,
            chosen_by=ways[rows[places]],
        )
        self.training_set_ = training.under(learnt_changes)
        probe = self.fit_probe(self.training_set_)

        self._expect(features, unlabelled, probe, rows, places)
        self.changes_ = score_changes(
            self.out_of_fold_, validated.views, self._blended(view_members), learnt_changes, self.expected_.accuracy
        )
        self.label_distributions_ = self._label_distributions(features)
        self.doubted_ = _doubted(self.out_of_fold_, judged)
        self.unvalidated_classes_ = [names[code] for code in validated.targets[~judged].unique()]
        return self

    def predict_proba(self, X: ArrayLike | Tensor) -> np.ndarray:
        """[row, class]. With several findings per row, each has a probability of its own."""
        features = as_features(self, X).double()  # so that a row's answer does not depend on the size of the batch
        return probabilities_of(self.logits(features), self.multilabel_).numpy()

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        """[row] of `classes_`, or with several findings [row, finding] of 0 and 1."""
        answers = decide(torch.from_numpy(self.predict_proba(X)), self.multilabel_).numpy()
        return answers.astype(np.int64) if self.multilabel_ else self.classes_[answers]

    def logits(self, features: Tensor) -> Tensor:
        weight, bias = self.probe_.weight.to(features), self.probe_.bias.to(features)
        return self.metric_.unit(features) @ weight + bias

    def fit_probe(self, training: TrainingSet) -> LinearProbe:
        """The same model from other labels, such as some of `training_set_`, with the calibration kept."""
        members = self._fit_members(training)
        return LinearProbe(self._blended(members.weight), self._blended(members.bias))

    def validation(self) -> Validation:
        """All that the labels say of it."""
        held_out = self.out_of_fold_
        found = Validation(expected=self.expected_, calibration=held_out.calibration_bins())
        if self.multilabel_:
            found.task = "multilabel"
            found.multilabel = held_out.finding_scores()
        else:
            found.cross_validation = held_out.class_scores()
        if len(self.metric_.parts) > 1:
            weights = choose_part_weights(self.metric_, self.training_set_)
            found.part_weights = {name: weight for (name, _), weight in zip(self.metric_.parts, weights, strict=True)}
        if self.changes_:
            found.changes = self.changes_
            found.robustness = {name: scores.accuracy for name, scores in self.changes_.items()}
        found.automatic_shares = self.automatic_shares_
        return found

    def _classes_for(self, labels: Labels | Findings, rows: np.ndarray) -> list[str]:
        return classes_among(labels, rows)

    def _choose_blend(self, held_out: Tensor, targets: Tensor) -> Tensor:
        return choose_blend(held_out, targets)

    def _fit_members(self, training: TrainingSet) -> LinearProbe:
        """The regressions as one probe: the outputs of one, then those of the next."""
        weights = choose_part_weights(self.metric_, training)
        probes = [fit_ridge(self.metric_, training, weights)]
        if self._with_logistic:
            probes.append(fit_logistic(self.metric_, training, weights))
        return LinearProbe(torch.cat([each.weight for each in probes], 1), torch.cat([each.bias for each in probes]))

    def _blended(self, outputs: Tensor) -> Tensor:
        """[..., class], from the members' outputs side by side."""
        return self._blend @ outputs.unflatten(-1, (len(self._blend), len(self.classes_)))

    def _expect(
        self, features: Tensor, unlabelled: np.ndarray, probe: LinearProbe, rows: np.ndarray, validated: np.ndarray
    ) -> None:
        """Estimate the accuracy on the unlabelled rows, and make the confidence agree with it."""
        held_out, training = self.out_of_fold_, self.training_set_
        sample = self.metric_.unit(features[evenly_spaced(unlabelled, _MOST_EXPECTED)])
        logits = probe.logits(sample)
        if len(unlabelled) and len(validated) < min(len(rows), _MOST_CROSS_VALIDATED):
            estimate = self._accuracy_beside_batches(features, unlabelled, rows, validated)
        else:
            estimate = expected_accuracy(held_out, probabilities_of(logits, self.multilabel_))
        temperature = 1.0
        if len(unlabelled) and not held_out.random.all():
            temperature = temperature_for(logits, self.multilabel_, estimate.accuracy)
        self.probe_ = LinearProbe(probe.weight / temperature, probe.bias / temperature)

        # The random labels stand for the same images, and all labels serve where no image is unlabelled.
        stand_ins = held_out.probabilities[held_out.random | (len(unlabelled) == 0), 0]
        before = torch.cat([probabilities_of(logits, self.multilabel_), stand_ins])
        after = torch.cat([probabilities_of(logits / temperature, self.multilabel_), stand_ins])
        self.error_rates_ = ErrorRates(held_out, after)
        self.automatic_shares_ = automatic_shares(held_out, before, after)
        compared = sample if len(sample) >= _FEWEST_COMPARED else training.unit[:_MOST_EXPECTED]
        self.expected_ = expect(estimate, self.error_rates_, training.counts, self._unsettled(compared))

    def _accuracy_beside_batches(
        self, features: Tensor, unlabelled: np.ndarray, rows: np.ndarray, validated: np.ndarray
    ) -> Interval:
        """Batches took the easy images out of the unlabelled ones. So estimate for both, and take the batches off."""
        in_batches = np.setdiff1d(np.arange(len(rows)), validated)
        confirmed = self.training_set_[in_batches]
        probe = self.fit_probe(self.training_set_[validated])
        both = evenly_spaced(np.union1d(unlabelled, rows[in_batches]), _MOST_EXPECTED)
        probabilities = probabilities_of(probe.logits(self.metric_.unit(features[both])), self.multilabel_)
        right = are_right(probe.logits(confirmed.unit), confirmed.targets)
        return expected_accuracy(self.out_of_fold_, probabilities).without(right, len(unlabelled))

    def _unsettled(self, unit: Tensor) -> float:
        """The share of these images whose answer would differ with half of the labels."""
        everything = self.training_set_.under([])
        half = everything[np.random.RandomState(0).permutation(len(everything))[::2]]
        mapping = self.metric_.maps(self.metric_.given_weights)[0]
        probes = [solve_ridge(each, mapping, USUAL_PENALTY) for each in (everything, half)]
        first, second = (answers_of(probe.logits(unit), self.multilabel_) for probe in probes)
        return float((first != second).view(len(unit), -1).any(dim=1).double().mean())

    def _label_distributions(self, features: Tensor) -> np.ndarray:
        """A fitted image would only be told its own label, so it has the probabilities of cross-validation."""
        found = self._probabilities(features)
        found[self.out_of_fold_.rows] = self.out_of_fold_.probabilities.mean(dim=1)
        return found.numpy()

    def _probabilities(self, features: Tensor) -> Tensor:
        found = chunks.empty(len(features), len(self.classes_))
        for chunk, part in zip(found.split(chunks.ROWS), features.split(chunks.ROWS), strict=True):
            chunk.copy_(probabilities_of(self.logits(part), self.multilabel_))
        return found


def _per_row(values: Any, features: Tensor, name: str) -> np.ndarray:
    found = np.asarray(values)
    if found.shape != (len(features),):
        raise InputError(f"{name} has the shape {found.shape}. Give one for each of the {len(features):,} rows.")
    return found


def require_enough_labels(targets: Tensor, names: list[str], groups: np.ndarray | None) -> None:
    if not len(targets):
        raise TooFewLabelsError("There is no label to learn from. Label some images of each class.")
    if not differ(targets):
        which = "the same findings" if targets.ndim == 2 else f"one class, {names[int(targets[0])]}"
        raise TooFewLabelsError(f"All labelled images have {which}. Label some images of another class.")
    if groups is not None and len(np.unique(groups)) < 2:
        raise TooFewLabelsError(
            "All labelled images are of one group, so the accuracy on another group cannot be known. "
            "Label images of a second group, or go without groups (--group none)."
        )


def _places_to_validate(training: TrainingSet, chosen_by: np.ndarray) -> np.ndarray:
    """A batch echoes the classifier that filled it, so its labels would give the held-out ones away."""
    places = np.flatnonzero(chosen_by != GRID)
    if not differ(training.targets[places]) or len(np.unique(training.group_numbers[places])) < 2:
        places = np.arange(len(training))
    return evenly_spaced(places, _MOST_CROSS_VALIDATED)


def _doubted(held_out: OutOfFold, judged: Tensor) -> list[int]:
    probabilities, targets = held_out.probabilities.mean(dim=1), held_out.targets
    if held_out.multilabel:
        by_finding = torch.where(targets, probabilities, 1 - probabilities)[:, targets.sum(dim=0) > 1]
        given = pad(by_finding, (0, 1), value=1).amin(dim=1)
        best = 1 - given
    else:
        given = probabilities.gather(1, targets[:, None])[:, 0]
        best = probabilities.amax(dim=1)
    doubted = (best > _DOUBTING_ODDS * given) & judged
    ranking = (given - best).argsort(stable=True)
    return held_out.rows[ranking[doubted[ranking]].numpy()].tolist()
