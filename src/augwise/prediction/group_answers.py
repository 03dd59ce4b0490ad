"""The answer for each group of images, how far to trust those answers, and their table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.metrics import Estimate
from augwise.classifiers.number_scores import score_numbers
from augwise.classifiers.pooling import Pooling, members_of
from augwise.classifiers.results import Expected, ExpectedNumbers, NumberScores
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import Target, labelled_rows, link_of, own_test
from augwise.classifiers.validation import validate
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.scale import number_text
from augwise.labels.findings import label_cell
from augwise.prediction.groups import GroupLabels
from augwise.storage.tables import text_cell, write_csv

GROUPS_SUFFIX = ".groups.csv"
_TELLING = 3  # images that are named for each group


class GroupSummary(BaseModel):
    name: str  # of the column, such as patient
    groups: int
    counts: dict[str, int]  # of the predicted labels
    share: float  # of a group's images, the most telling, that its answer is the mean of
    background: str | None  # the class of a group that shows no other
    from_witnesses: bool  # only groups had labels, and the classifier found the images that show them
    partly_labelled: bool  # the expected accuracy takes some groups to be what a few of their images are
    test: Estimate | NumberScores | None = None  # on labelled groups that were not learnt from


def are_answered(data: Catalog | ImageSet) -> bool:
    """A scene's blocks only keep neighbouring tiles in one fold."""
    return data.groups is not None and not (data.parts and data.group_name == "block")


@dataclass(frozen=True)
class GroupAnswers:
    """An image without a group is one of its own."""

    images: ImageSet
    classifier: Classifier
    pooling: Pooling
    target: Target  # a number's has the groups' own intervals
    names: list[str]
    members: list[np.ndarray]
    probabilities: Tensor  # [group, class]
    label: Tensor
    telling: list[np.ndarray]  # the images that speak most for its label, or if that is the background, against it

    @classmethod
    def of(cls, classifier: Classifier, images: ImageSet, probabilities: Tensor) -> GroupAnswers:
        """From the `probabilities` [image, class]."""
        assert images.groups is not None
        pooling = classifier.info.pooling or Pooling()
        target = pooling.evidence.restored().target if pooling.evidence else classifier.target
        members = members_of(images.groups.group_ids())
        names = [images.groups.name(own[0]) or images.ids[own[0]] for own in members]
        logits = target.logits_from(probabilities)
        pooled = target.probabilities(pooling.logits(logits, members))
        label = target.decide(pooled, classifier.thresholds)

        ranks = pooled + target.members(label, pooled.shape[1])
        if pooling.rule.background is not None:
            ranks[:, pooling.rule.background] = -1
        scores = (pooling.rule.scores(logits[own])[:, code] for own, code in zip(members, ranks.argmax(1), strict=True))
        orders = (each.argsort(descending=True, stable=True)[:_TELLING].numpy() for each in scores)
        telling = [own[order] for own, order in zip(members, orders, strict=True)]
        return cls(images, classifier, pooling, target, names, members, pooled, label, telling)

    @property
    def classes(self) -> list[str]:
        return self.classifier.info.classes

    @property
    def expected(self) -> Expected | ExpectedNumbers | None:
        evidence = self.pooling.evidence
        return validate(evidence.restored(), self.classifier.info.thresholds).expected if evidence else None

    def labels(self, rows: np.ndarray | None = None) -> GroupLabels | None:
        """Of these images, by default all."""
        images = self.images
        if images.groups is None or (self.target.exclusive and images.findings is not None):
            return None
        labels = self.target.labels_of(images)
        rows = labelled_rows(labels) if rows is None else np.intersect1d(rows, labelled_rows(labels))
        named = np.unique(images.groups.group_ids(), return_inverse=True)[1]
        return (
            GroupLabels(self.target, named, rows, self.target.truth(labels, rows, self.classes)) if len(rows) else None
        )

    def given(self, rows: np.ndarray | None = None) -> dict[int, Tensor]:
        """By its place, the truth of each group that those labels settle."""
        if (found := self.labels(rows)) is None:
            return {}
        return {int(found.numbers[place]): truth for place, truth in found.known(self.pooling.rule).items()}

    def scores(self, were_learnt: bool) -> Estimate | NumberScores | None:
        """On the test split, or on all labelled groups if these images have none and were not learnt from."""
        test = own_test(self.images)
        given = self.given(test if were_learnt or len(test) else None)
        assert self.images.group_ids is not None
        learnt = set(self.images.group_ids[self.images.training_indices].tolist() if len(test) else ())
        given = {n: truth for n, truth in given.items() if self.images.group_ids[self.members[n][0]] not in learnt}
        if not given:
            return None
        places, truth = list(given), torch.stack(list(given.values()))
        if link := link_of(self.target):
            return score_numbers(link, self.probabilities[places], truth, None)
        return Estimate.of(self.target.score(self.label[places], truth))

    def summary(self, test: Estimate | NumberScores | None) -> GroupSummary:
        rule, evidence = self.pooling.rule, self.pooling.evidence
        counts = self.target.members(self.label, len(self.classes)).sum(dim=0).tolist()
        return GroupSummary(
            name=self.images.group_name or "group",
            groups=len(self.names),
            counts={} if link_of(self.target) else dict(zip(self.classes, counts, strict=True)),
            share=rule.share,
            background=None if rule.background is None else self.classes[rule.background],
            from_witnesses=self.pooling.from_witnesses,
            partly_labelled=bool(evidence and evidence.partly_labelled),
            test=test,
        )


def write_groups(answers: GroupAnswers, unfamiliar: Tensor, catalog: Catalog, path: Path) -> None:
    """A group of the `catalog` of which nothing could be read has a row without an answer."""
    figures = ["value", "low", "high"] if link_of(answers.target) else ["confidence"]
    header = ["group", "label", "images", "telling", *figures, "given_label", "unfamiliar"]
    header += [] if link_of(answers.target) else [f"p_{name}" for name in answers.classes]
    lost = [file.path for file in catalog.left_out if catalog.group_name == "file"]
    unread = sorted({*filter(None, catalog.groups or ()), *lost} - set(answers.names))
    empty = ([text_cell(name), "", 0, *[""] * (len(header) - 3)] for name in unread)
    write_csv(path, header, [*_rows(answers, unfamiliar), *empty])


def _rows(answers: GroupAnswers, unfamiliar: Tensor) -> Iterator[list[object]]:
    target, link, given = answers.target, link_of(answers.target), answers.given()

    def cell(answer: Tensor | None) -> str:
        if answer is None or (target.exclusive and answer < 0):  # no label, or a class that was not learnt
            return ""
        return label_cell(target.names(answer, answers.classes), target.task == "multilabel")

    for place, (name, own) in enumerate(zip(answers.names, answers.members, strict=True)):
        label, probabilities = answers.label[place], answers.probabilities[place]
        telling = "|".join(answers.images.ids[image] for image in answers.telling[place])
        row: list[object] = [text_cell(name), cell(label), len(own), text_cell(telling)]
        if link is None:
            row.append(f"{target.confidence(probabilities, label):.6f}")
        else:  # an image's interval says nothing of a group's
            ends = [number_text(float(end)) for end in link.interval(probabilities[0])]
            row += [number_text(float(label)), *(ends if answers.pooling.evidence else ("", ""))]
        row += [cell(given.get(place)), int(unfamiliar[own].sum())]
        yield row + ([] if link else [f"{probability:.6f}" for probability in probabilities])
