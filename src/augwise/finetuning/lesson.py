"""What the student learns from, and which labels are kept from it so that they can judge it.

A label can flatter a score in two ways: the student learns it, or the teacher passes it on to the images around it.
So the held-out labels' groups are never shown, and they are dealt into folds. An unlabelled image is taught only if the
teachers that each lack one fold all give it the same answer, which then owes little to any one fold.
A label still keeps a wrong answer from being agreed on around it, and `foregone_answers` takes that credit back.
Answers about a number are never the same, so there one teacher lacks all the held-out labels.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.cross_validation import FOLDS, assign_folds, cross_val_logits
from augwise.classifiers.fitting import Fit, Foregone, TooFewLabelsError, fit_labels
from augwise.classifiers.regression import fit_regressions
from augwise.classifiers.targets import Number, Target, classes_among, labelled_rows, labels_of, own_test, target_for
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.imageset import TRAINING_SPLITS, ImageSet
from augwise.data.splits import folds
from augwise.errors import InputError
from augwise.prediction.fitting import Embedded, checked_labels
from augwise.storage.tensors import read_tensors, write_tensors

FEWEST_LABELS = 20
_FEWEST_IMAGES = 50  # a network would learn fewer by heart
_FEWEST_GROUPS = 4  # two to learn from, and two to judge by
_HELD_OUT_SHARE = 0.2  # of the images
_ENOUGH_HELD_OUT = 300  # labels: more would narrow the interval little, and are better learnt from
_LABELS_PER_HELD_OUT_NUMBER = 4  # the teacher needs the others
_LEAST_TAUGHT = 0.75  # of the images that the teacher gives a class
_LOTS = 20  # in which labels are held out, each with its share of every class


@dataclass(frozen=True)
class Labelled:
    """The labels outside the user's test split."""

    target: Target
    classes: list[str]
    rows: np.ndarray
    truth: Tensor
    groups: np.ndarray  # [image], of every image. One without a group is its own

    @classmethod
    def of(cls, images: ImageSet) -> Labelled:
        """Too little to train a network on is refused, before anything is embedded."""
        labels = checked_labels(images)
        rows = labelled_rows(labels, without=own_test(images))
        groups = np.arange(len(images)) if images.group_ids is None else images.group_ids
        usable = len(images) - len(own_test(images))
        if len(rows) < FEWEST_LABELS:
            raise InputError(
                f"{images.name} has {len(rows)} labels, and finetune needs {FEWEST_LABELS} or more. "
                "Add some with augwise label, or use augwise predict, which needs fewer."
            )
        if usable < _FEWEST_IMAGES:
            raise InputError(
                f"{images.name} has {usable} images, and a network would learn so few by heart. "
                f"Give {_FEWEST_IMAGES} or more, which need not all be labelled, or use augwise predict."
            )
        if len(np.unique(groups[rows])) < _FEWEST_GROUPS:
            raise InputError(
                f"The labels of {images.name} are of fewer than {_FEWEST_GROUPS} groups, too few both to train a "
                "network and to judge it. Label images of more groups, or use augwise predict."
            )
        target, classes = target_for(labels, rows), classes_among(labels, rows)
        return cls(target, classes, rows, target.truth(labels, rows, classes), groups)

    @property
    def is_number(self) -> bool:
        return isinstance(self.target, Number)

    @property
    def strata(self) -> np.ndarray:
        return self.target.strata(self.truth)


@dataclass(frozen=True)
class Lesson:
    rows: np.ndarray  # the images that the student is shown
    answers: Tensor  # for each of them: its label, or the teachers' answer
    labelled: np.ndarray  # [row] bool: it is a given label
    held_out: np.ndarray  # the labelled images that judge the student

    @property
    def taught(self) -> np.ndarray:
        """The images whose given label the student learns."""
        return self.rows[self.labelled]

    def save(self, path: Path) -> None:
        write_tensors(path, "finetuning", {name: torch.as_tensor(each) for name, each in vars(self).items()}, {})

    @classmethod
    def load(cls, path: Path) -> Lesson:
        stored, _ = read_tensors(path, "finetuning")
        return cls(stored["rows"].numpy(), stored["answers"], stored["labelled"].numpy(), stored["held_out"].numpy())


def make_lesson(images: ImageSet, embedded: Embedded, labelled: Labelled) -> Lesson:
    """`embedded` is by the teacher."""
    is_held = _held_out(images, labelled, embedded.taught)
    held_out = labelled.rows[is_held]
    hidden = np.isin(labelled.groups, labelled.groups[np.union1d(held_out, embedded.test)])
    hidden[labelled.rows] = True
    others = np.flatnonzero(~hidden)
    answers, agreed = _consensus(images, embedded, labelled, is_held, others)
    if len(others) and not labelled.is_number:
        answers, agreed = _with_every_class(
            _teacher(images, embedded, labelled, embedded.test), others, answers, agreed
        )
    return Lesson(
        rows=np.concatenate([labelled.rows[~is_held], others[agreed]]),
        answers=torch.cat([labelled.truth[~is_held], answers[agreed]]),
        labelled=np.arange((~is_held).sum() + agreed.sum()) < (~is_held).sum(),
        held_out=held_out,
    )


def foregone_answers(embedded: Embedded, labelled: Labelled, lesson: Lesson) -> Foregone:
    """The held-out images on which teachers that lack their label agree, and are wrong.

    An unlabelled image like that is taught with the wrong answer. So the student gets no credit for them.
    """
    if labelled.is_number or lesson.labelled.mean() >= 0.5:  # then the teachers' answers hardly shape it
        return {}
    target, rows, metric = labelled.target, labelled.rows, embedded.metric
    unit, groups = metric.unit_rows(embedded.features, rows), labelled.groups[rows]
    training = TrainingSet(unit, labelled.truth, len(labelled.classes), groups, Views.none(unit.shape[1]), target)
    is_held = np.isin(rows, lesson.held_out)
    assignments = np.full((FOLDS, len(rows)), -1)
    for seed, assignment in enumerate(assignments):
        assignment[is_held] = assign_folds(labelled.strata[is_held], groups[is_held], 1, seed)[0]
    logits, _ = cross_val_logits(partial(fit_regressions, metric, False), training, training.views, assignments)
    answers = target.answers(logits)
    agreed = target.score(answers, answers[:, :1]).all(dim=1) & ~target.score(answers[:, 0], labelled.truth)
    places = np.flatnonzero(is_held & agreed.numpy())
    return {int(rows[place]): target.names(answers[place, 0], labelled.classes) for place in places}


def _held_out(images: ImageSet, labelled: Labelled, taught_before: np.ndarray) -> np.ndarray:
    """[label] bool: whole groups, up to a share of all images. Where labels are few, that is all of them.

    A split that is not for training comes first, since other commands score a model on it.
    """
    groups = labelled.groups[labelled.rows]
    lots = folds(labelled.strata, groups, _LOTS) + 1
    lots[np.isin(groups, groups[~np.isin(images.splits[labelled.rows], TRAINING_SPLITS)])] = 0
    may_judge = ~np.isin(labelled.rows, taught_before)
    if len(np.unique(groups[may_judge])) < 2:
        raise InputError(
            "This model has been trained on these labels already, so they cannot judge a new one. "
            "Give the model that it was fine-tuned from, or add labels."
        )
    most_images = _HELD_OUT_SHARE * (len(images) - len(own_test(images)))
    most_labels = _ENOUGH_HELD_OUT
    if labelled.is_number:
        most_labels = min(most_labels, len(groups) // _LABELS_PER_HELD_OUT_NUMBER)
    held = (lots == 0) & may_judge
    for lot in range(1, _LOTS + 1):
        more = (lots <= lot) & may_judge
        too_many = held.sum() >= most_labels or np.isin(labelled.groups, groups[more]).sum() > most_images
        if too_many and len(np.unique(groups[held])) >= 2:
            break
        held = more
    return held


def _teacher(images: ImageSet, embedded: Embedded, labelled: Labelled, unseen: np.ndarray) -> Fit:
    return fit_labels(
        embedded.features,
        labels_of(images),
        embedded.groups,
        test=unseen,
        taught=embedded.taught,
        metric=embedded.metric,
        classes=labelled.classes,
        repeats=1,
    )


def _with_every_class(teacher: Fit, rows: np.ndarray, answers: Tensor, agreed: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """On a class with two or three labels the teachers seldom agree, and the student would unlearn it.

    So a class keeps at least the surest three quarters of the `rows` that the `teacher` with all labels gives it.
    """
    target, probabilities = teacher.target, teacher.probabilities[rows]
    own = target.decide(probabilities)
    margins = target.margin(probabilities).numpy()
    answers, agreed = answers.clone(), agreed & target.score(answers, own).numpy()
    for members in target.members(own, len(teacher.classes)).T.numpy():
        if agreed[members].sum() < _LEAST_TAUGHT * members.sum():
            surer = members & (margins >= np.quantile(margins[members], 1 - _LEAST_TAUGHT))
            answers[surer], agreed[surer] = own[surer], True
    return answers, agreed


def _consensus(
    images: ImageSet, embedded: Embedded, labelled: Labelled, is_held: np.ndarray, rows: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """The teachers' answers for the images `rows`, and whether they all agree on each."""
    target, count = labelled.target, len(labelled.classes)
    if not len(rows):
        return labelled.truth[:0], np.zeros(0, bool)
    held_out = labelled.rows[is_held]
    (assignment,) = assign_folds(labelled.strata[is_held], labelled.groups[held_out], repeats=1)
    if labelled.is_number:
        assignment = np.zeros_like(assignment)
    votes, known = [], []
    for fold in np.unique(assignment):
        unseen = np.union1d(embedded.test, held_out[assignment == fold])
        with suppress(TooFewLabelsError):  # that fold has the only label of one of two classes
            teacher = _teacher(images, embedded, labelled, unseen)
            votes.append(teacher.answers(embedded.features[rows]))
            known.append(teacher.training.counts > 0)
    if not votes:
        return labelled.truth[:1].expand(len(rows), *labelled.truth.shape[1:]), np.zeros(len(rows), bool)

    answers = target.decide(target.marks(torch.stack(votes), count).float().mean(dim=0))
    agreed = torch.ones(len(rows), dtype=torch.bool)
    for own, knows in zip(votes, known, strict=True):
        # A teacher without a label of some class has no say on the images of that class.
        abstains = (target.members(answers, count) & ~knows).any(dim=1)
        agreed &= target.score(own, answers) | abstains
    return answers, agreed.numpy()
