"""What a classifier is asked for. Each kind of target is one class here, and nothing else tells them apart.

`truth` and `answers` have a row for each image, in the form that the kind gives them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from augwise.classifiers.link import HELD, Link
from augwise.data.imageset import NO_LABEL, Findings, ImageSet, Labels
from augwise.data.scale import Numbers
from augwise.errors import InputError

Task = Literal["multiclass", "multilabel", "number", "grade"]
VALUE = "value"  # the one "class" of a number or a grade
_STRATA = 5  # of a number
NO_THRESHOLD = -1.0
# What people call the class without faults, less its spaces and dashes.
_GOOD_NAMES = re.compile(r"good|ok(ay)?|normal|pass(ed)?|healthy|(no|non|not)(defect|fault)\w*|(defect|fault)free")


class Target(ABC):
    """What turns logits into answers is plain torch, and can be traced."""

    exclusive: ClassVar[bool]  # an image has exactly one of the classes
    being_right: ClassVar[str]  # completes "Expect about 90% of the images ..."
    guessing: ClassVar[str]  # completes "no better than always ..."
    # Factors that may turn ridge regression's outputs into logits.
    sharpness: ClassVar[tuple[float, ...]] = (2.0, 3.0, 4.5, 7.0, 10.0, 15.0)

    @property
    @abstractmethod
    def task(self) -> Task:
        """As it is stored."""

    @abstractmethod
    def labels_of(self, images: ImageSet) -> Labels | Findings | None:
        """Their labels, read as this kind."""

    @abstractmethod
    def labels_from(self, names: Sequence[Sequence[str] | None]) -> Labels | Findings:
        """From the names that each image is given, or None."""

    @abstractmethod
    def truth(self, labels: Labels | Findings | None, rows: np.ndarray, classes: Sequence[str]) -> Tensor:
        """The labels of these rows, in the form of answers about `classes`."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """[..., class]"""

    @abstractmethod
    def logits_from(self, probabilities: Tensor) -> Tensor:
        """Some that give these probabilities."""

    @abstractmethod
    def decide(self, probabilities: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """The answers. `thresholds` [class] has `NO_THRESHOLD` where none is set."""

    @abstractmethod
    def confidence(self, probabilities: Tensor, answers: Tensor) -> Tensor:
        """[...]: the probability that the answer is wholly right."""

    @abstractmethod
    def margin(self, probabilities: Tensor) -> Tensor:
        """[...]: how far the likeliest answer is from becoming another."""

    @abstractmethod
    def support(self, probabilities: Tensor, truth: Tensor, judged: Tensor) -> tuple[Tensor, Tensor]:
        """[image] each: the probability of the given label where it is weakest, and that of its strongest rival.

        Only the classes that can be `judged` [class] count.
        """

    @abstractmethod
    def score(self, answers: Tensor, truth: Tensor) -> Tensor:
        """Booleans [..., image]: the answer is wholly right."""

    @abstractmethod
    def loss(self, logits: Tensor, marks: Tensor) -> Tensor:
        """[..., image]: the log loss of `logits` [..., image, class]. `marks` [image, class] may be probabilities."""

    @abstractmethod
    def smoothed(self, marks: Tensor, doubt: float) -> Tensor:
        """As probabilities, if a label were drawn blindly with the chance `doubt`."""

    @abstractmethod
    def marks(self, answers: Tensor, class_count: int) -> Tensor:
        """Booleans [..., class]: the answer holds that class."""

    @abstractmethod
    def aims(self, marks: Tensor) -> Tensor:
        """[..., class]: what ridge regression should put out, so that its outputs rank as logits do."""

    @abstractmethod
    def strata(self, truth: Tensor) -> np.ndarray:
        """[image], from 0. Folds and samples that share these out evenly leave no class out."""

    @abstractmethod
    def widened(self, truth: Tensor, class_count: int) -> Tensor:
        """The same truth, for a classifier that has further classes after these."""

    def answers(self, logits: Tensor, thresholds: Tensor | None = None) -> Tensor:
        return self.decide(self.probabilities(logits), thresholds)

    def giving(self, logits: Tensor, marks: Tensor) -> Tensor:
        """As sure as these `logits` [..., class], but of the answer that has these `marks`."""
        return torch.where(marks, logits.abs(), -logits.abs())

    def members(self, answers: Tensor, class_count: int) -> Tensor:
        """Booleans [..., class]: the answer counts towards that class."""
        return self.marks(answers, class_count)

    def shortfalls(self, errors: Tensor, aims: Tensor) -> Tensor:
        """What counts of ridge regression's `errors`. An output that overshoots its aim is no error."""
        return torch.where(aims > 0, errors, -errors).clamp(min=0)

    def kinds(self, probabilities: Tensor, classes: Sequence[str]) -> tuple[Tensor, Sequence[str]]:
        """The probabilities [image, kind] and names of the kinds of image, whose shares may change without drift."""
        return probabilities, classes

    def names(self, answer: Tensor, classes: Sequence[str]) -> tuple[str, ...]:
        """The classes that one answer holds."""
        return tuple(classes[place] for place in self.marks(answer, len(classes)).nonzero()[:, 0].tolist())


class OneClass(Target):
    """An answer is a class number. A label of a class that is not asked about is -1."""

    task = "multiclass"
    exclusive = True
    being_right = "to be labelled right"
    guessing = "guessing the largest class"

    def labels_of(self, images: ImageSet) -> Labels | None:
        if images.findings is not None:
            raise InputError(
                f"The labels of {images.name} are findings, but the classifier gives each image one class. "
                "Give one class for each image, or fit a new classifier on the findings."
            )
        return images.target

    def labels_from(self, names: Sequence[Sequence[str] | None]) -> Labels:
        return Labels.from_names([own[0] if own else None for own in names])

    def truth(self, labels: Labels | Findings | None, rows: np.ndarray, classes: Sequence[str]) -> Tensor:
        if labels is None:
            return torch.zeros(0, dtype=torch.int64)
        assert isinstance(labels, Labels)
        return torch.from_numpy(_places(labels, classes)[labels.codes[rows]])

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def logits_from(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()

    def decide(self, probabilities: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """A class with a threshold is given exactly when it reaches that; of several that do, the likeliest.

        Otherwise the answer is the likeliest of the classes without one.
        """
        if thresholds is None:
            return probabilities.argmax(dim=-1)
        is_set = thresholds >= 0
        reached = is_set & (probabilities >= thresholds)
        # Probabilities lie within 1 of each other, so steps of 2 rank the three cases before them.
        rank = 2 * reached.to(probabilities.dtype) - 2 * (is_set & ~reached).to(probabilities.dtype)
        return (probabilities + rank).argmax(dim=-1)

    def confidence(self, probabilities: Tensor, answers: Tensor) -> Tensor:
        return probabilities.gather(-1, answers[..., None])[..., 0]

    def margin(self, probabilities: Tensor) -> Tensor:
        first, second = probabilities.topk(2).values.unbind(dim=-1)
        return first - second

    def support(self, probabilities: Tensor, truth: Tensor, judged: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(judged[truth], self.confidence(probabilities, truth), 1), probabilities.amax(dim=1)

    def score(self, answers: Tensor, truth: Tensor) -> Tensor:
        return answers == truth

    def loss(self, logits: Tensor, marks: Tensor) -> Tensor:
        return -(logits.log_softmax(dim=-1) * marks).sum(dim=-1)

    def smoothed(self, marks: Tensor, doubt: float) -> Tensor:
        return marks * (1 - doubt) + doubt / marks.shape[-1]

    def marks(self, answers: Tensor, class_count: int) -> Tensor:
        return answers[..., None] == torch.arange(class_count, device=answers.device)

    def giving(self, logits: Tensor, marks: Tensor) -> Tensor:
        best, own = logits.amax(dim=-1, keepdim=True), (logits * marks).sum(dim=-1, keepdim=True)
        return torch.where(marks, best, torch.where(logits == best, own, logits))

    def aims(self, marks: Tensor) -> Tensor:
        return marks.float()

    def strata(self, truth: Tensor) -> np.ndarray:
        return truth.numpy()

    def widened(self, truth: Tensor, class_count: int) -> Tensor:
        return truth


class SeveralFindings(Target):
    """An answer is a boolean for each finding. A finding that is not asked about is left out."""

    task = "multilabel"
    exclusive = False
    being_right = "to have every finding right"
    guessing = "giving the commonest answer"

    def labels_of(self, images: ImageSet) -> Findings | None:
        """A table in which no image has two findings still holds findings."""
        if images.findings is not None or images.target is None:
            return images.findings
        classes, codes = images.target.classes, images.target.codes
        return Findings(classes, codes[:, None] == np.arange(len(classes)), codes != NO_LABEL)

    def labels_from(self, names: Sequence[Sequence[str] | None]) -> Findings:
        return Findings.from_sets(names)

    def truth(self, labels: Labels | Findings | None, rows: np.ndarray, classes: Sequence[str]) -> Tensor:
        present = np.zeros((len(rows), len(classes)), bool)
        if labels is not None:
            assert isinstance(labels, Findings)
            places = _places(labels, classes)
            shared = places != NO_LABEL
            present[:, places[shared]] = labels.present[rows][:, shared]
        return torch.from_numpy(present)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def logits_from(self, probabilities: Tensor) -> Tensor:
        return probabilities.logit(torch.finfo(probabilities.dtype).eps)

    def decide(self, probabilities: Tensor, thresholds: Tensor | None = None) -> Tensor:
        """A threshold replaces one half."""
        if thresholds is None:
            return probabilities > 0.5
        is_set = thresholds >= 0
        return (is_set & (probabilities >= thresholds)) | (~is_set & (probabilities > 0.5))

    def confidence(self, probabilities: Tensor, answers: Tensor) -> Tensor:
        return torch.where(answers, probabilities, 1 - probabilities).prod(dim=-1)

    def margin(self, probabilities: Tensor) -> Tensor:
        return (2 * probabilities - 1).abs().amin(dim=-1)

    def support(self, probabilities: Tensor, truth: Tensor, judged: Tensor) -> tuple[Tensor, Tensor]:
        given = torch.where(truth, probabilities, 1 - probabilities).where(judged, 1).amin(dim=1)
        return given, 1 - given

    def score(self, answers: Tensor, truth: Tensor) -> Tensor:
        return (answers == truth).all(dim=-1)

    def loss(self, logits: Tensor, marks: Tensor) -> Tensor:
        return (softplus(logits) - logits * marks).sum(dim=-1)

    def smoothed(self, marks: Tensor, doubt: float) -> Tensor:
        return marks * (1 - doubt) + doubt / 2

    def marks(self, answers: Tensor, class_count: int) -> Tensor:
        return answers

    def aims(self, marks: Tensor) -> Tensor:
        return marks.float() - 0.5

    def strata(self, truth: Tensor) -> np.ndarray:
        """An image's rarest finding, or 0 for none."""
        rarity = truth / truth.sum(dim=0).clamp(min=1)
        return ((rarity.argmax(dim=1) + 1) * truth.any(dim=1)).numpy()

    def widened(self, truth: Tensor, class_count: int) -> Tensor:
        return pad(truth, (0, class_count - truth.shape[1]))


@dataclass(frozen=True)
class Number(Target):
    """An answer is a value in the labels' own units, or the value of a grade.

    There is one logit, which the `link` turns into a value. Under a squared loss it is its own "probability", and the
    marks of an answer are the logit that it should have.
    """

    link: Link
    exclusive = False
    being_right = "to lie within their intervals"
    guessing = "answering the median"
    sharpness = (1.0,)

    @property
    def task(self) -> Task:
        return self.link.scale.task

    def labels_of(self, images: ImageSet) -> Numbers | None:
        if images.target is not None and not isinstance(images.target, Numbers):
            raise InputError(f"The labels of {images.name} are classes, but the classifier gives a {self.task}.")
        return images.target

    def labels_from(self, names: Sequence[Sequence[str] | None]) -> Numbers:
        return Numbers.on(self.link.scale, CLASSES.labels_from(names))

    def truth(self, labels: Labels | Findings | None, rows: np.ndarray, classes: Sequence[str]) -> Tensor:
        if labels is None:
            return torch.zeros(0)
        assert isinstance(labels, Numbers)
        return torch.from_numpy(labels.values[rows]).float()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits

    def logits_from(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def decide(self, probabilities: Tensor, thresholds: Tensor | None = None) -> Tensor:
        return self.link.values(probabilities[..., 0])

    def interval(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and the highest value [...] of the 90% interval."""
        return self.link.interval(probabilities[..., 0])

    def confidence(self, probabilities: Tensor, answers: Tensor) -> Tensor:
        return torch.full_like(answers, HELD)

    def margin(self, probabilities: Tensor) -> Tensor:
        """No value is nearer to becoming another than the rest are."""
        return torch.zeros_like(probabilities[..., 0])

    def support(self, probabilities: Tensor, truth: Tensor, judged: Tensor) -> tuple[Tensor, Tensor]:
        """As a share of the answer's own, under heavy tails. A neighbouring grade is a matter of opinion."""
        outputs = probabilities[:, 0]
        misses = self.link.misses(outputs, truth) / max(self.link.reach, 1e-6)
        if self.link.grades:
            misses = misses * ((self.link.places(outputs) - torch.from_numpy(self.strata(truth))).abs() > 1)
        return 1 / (1 + misses.square()), torch.ones_like(misses)

    def score(self, answers: Tensor, truth: Tensor) -> Tensor:
        return self.link.misses(self.link.outputs(answers), truth) <= self.link.reach

    def loss(self, logits: Tensor, marks: Tensor) -> Tensor:
        return (logits - marks).square().sum(dim=-1) / 2

    def smoothed(self, marks: Tensor, doubt: float) -> Tensor:
        return marks

    def marks(self, answers: Tensor, class_count: int) -> Tensor:
        return self.link.outputs(answers)[..., None]

    def members(self, answers: Tensor, class_count: int) -> Tensor:
        return torch.ones_like(answers, dtype=torch.bool)[..., None]

    def aims(self, marks: Tensor) -> Tensor:
        return marks

    def shortfalls(self, errors: Tensor, aims: Tensor) -> Tensor:
        return errors

    def strata(self, truth: Tensor) -> np.ndarray:
        """The grade, or the fifth of these values."""
        edges = torch.tensor(self.link.grades) if self.link.grades else truth.sort().values
        if not self.link.grades and len(truth):
            edges = edges[torch.arange(1, _STRATA) * len(truth) // _STRATA]
        return torch.bucketize(truth.contiguous(), edges).numpy()

    def widened(self, truth: Tensor, class_count: int) -> Tensor:
        return truth

    def kinds(self, probabilities: Tensor, classes: Sequence[str]) -> tuple[Tensor, Sequence[str]]:
        centres = torch.tensor([-1.0, 0.0, 1.0])
        return (-2 * (probabilities - centres).square()).softmax(dim=-1), ("low", "middling", "high")

    def names(self, answer: Tensor, classes: Sequence[str]) -> tuple[str, ...]:
        return (self.link.scale.name_of(float(answer)),)


CLASSES = OneClass()
FINDINGS = SeveralFindings()
TARGETS: dict[str, Target] = {target.task: target for target in (CLASSES, FINDINGS)}


def stored_target(task: Task, link: Link | None) -> Target:
    return TARGETS[task] if link is None else Number(link)


def link_of(target: Target) -> Link | None:
    """What must be stored of it, beside its task."""
    return target.link if isinstance(target, Number) else None


def target_for(labels: Labels | Findings | None, rows: np.ndarray | None = None, saved: Target | None = None) -> Target:
    """For the labelled `rows`, by default all. A number's is on their scale, or else on that of the `saved` target."""
    if isinstance(labels, Numbers):
        values = labels.values[labelled_rows(labels) if rows is None else rows]
        if isinstance(saved, Number):
            return Number(saved.link.including(labels.scale, values))
        return Number(Link.of(labels.scale, values))
    if saved is not None:
        return saved
    return FINDINGS if isinstance(labels, Findings) else CLASSES


def thresholds_for(classes: Sequence[str], thresholds: dict[str, float]) -> Tensor | None:
    """As `Target.decide` takes them."""
    return torch.tensor([thresholds.get(name, NO_THRESHOLD) for name in classes]) if thresholds else None


def labelled_rows(labels: Labels | Findings | None, without: np.ndarray | None = None) -> np.ndarray:
    if labels is None:
        return np.zeros(0, np.int64)
    rows = np.flatnonzero(labels.known if isinstance(labels, Findings) else labels.codes != NO_LABEL)
    return rows if without is None else np.setdiff1d(rows, without)


def labels_of(images: ImageSet) -> Labels | Findings | None:
    """Of whichever kind they are."""
    return images.findings or images.target


def own_test(images: ImageSet) -> np.ndarray:
    """The user's test split, which is only ever scored. One that augwise held out is learnt from like any other."""
    return np.flatnonzero((images.splits == "test") & (not images.held_out))


def classes_among(labels: Labels | Findings | None, rows: np.ndarray) -> list[str]:
    """Those that occur in these rows, in their own order."""
    if labels is None:
        return []
    if isinstance(labels, Numbers):
        return [VALUE]
    if isinstance(labels, Findings):
        codes = np.flatnonzero(labels.present[rows].any(axis=0))
    else:
        codes = np.unique(labels.codes[rows])
    return [labels.classes[code] for code in codes]


def means_good(name: str) -> bool:
    return bool(_GOOD_NAMES.fullmatch(re.sub(r"[\W_]", "", name.casefold())))


def differ(truth: Tensor) -> bool:
    return bool((truth != truth[:1]).any())


def taking_turns(classes: np.ndarray) -> np.ndarray:
    """The places in `classes` [row]: the first of each class, then the second of each, and so on."""
    by_class = classes.argsort(kind="stable")
    turns = np.empty(len(classes), np.int64)
    turns[by_class] = np.arange(len(classes)) - classes[by_class].searchsorted(classes[by_class])
    return turns.argsort(kind="stable")


def _places(labels: Labels | Findings, classes: Sequence[str]) -> np.ndarray:
    place_of = {name: place for place, name in enumerate(classes)}
    return np.array([place_of.get(name, NO_LABEL) for name in labels.classes], np.int64)
