"""What `predict` says of its answers for groups, and each one's most telling images."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from augwise.classifiers.metrics import Estimate
from augwise.classifiers.results import Expected, ExpectedNumbers
from augwise.classifiers.targets import TARGETS, link_of, taking_turns
from augwise.data.parts import PATH_GROUPINGS
from augwise.errors import listing
from augwise.prediction.group_answers import GroupAnswers, GroupSummary
from augwise.prediction.summary import Prediction
from augwise.report.pictures import Thumbnail, whole_picture

_MOST_GROUPS = 12  # on a page
_SHORT_SIDE = 128  # of a picture, in pixels


def group_sentences(prediction: Prediction) -> Iterator[str]:
    groups, expected = prediction.by_group, prediction.expected_by_group
    if groups is None:
        return
    if isinstance(expected, ExpectedNumbers):
        yield f"Expect a group's answer to be off by {expected.in_words} on average."
        if expected.high >= expected.guessing:
            guessing = expected.scale.amount(expected.guessing)
            yield f"That may be no better than always answering the median ({guessing})."
    elif isinstance(expected, Expected):
        target = TARGETS[prediction.task]
        yield (
            f"Expect about {expected.accuracy:.0%} of the groups {target.being_right} "
            f"({expected.low:.0%} to {expected.high:.0%})."
        )
        if expected.low <= expected.majority:
            yield f"That may be no better than always {target.guessing} ({expected.majority:.0%}). Label more groups."
    elif not (prediction.drift and prediction.drift.detected):
        yield "How often a group's answer is right is not known. That takes a label for each of ten groups or so."
    if expected and groups.partly_labelled:
        yield "That takes a group to be what its labelled images are, and some have only a few labelled."
    counts = listing(f"{count:,} {name}" for name, count in groups.counts.items() if count)
    each = "group" if groups.name in PATH_GROUPINGS else groups.name
    yield f"Answers for each {each}, {groups.groups:,} in all{f': {counts}' if counts else ''}. {_rule(groups)}"
    if isinstance(test := groups.test, Estimate):
        yield (
            f"Of the {test.test_images:,} labelled groups that were not learnt from, {test.accuracy:.0%} are right "
            f"({test.low:.0%} to {test.high:.0%})."
        )
    elif test and prediction.scale:
        error = prediction.scale.amount_between(test.error, test.low, test.high)
        yield f"The {test.test_images:,} labelled groups that were not learnt from are off by {error} on average."


def _rule(groups: GroupSummary) -> str:
    if groups.share == 1:
        return "Each is the mean over its images."
    otherwise = f", and is {groups.background} if those show nothing else" if groups.background else ""
    return f"Each rests on the most telling {groups.share:.0%} of its images{otherwise}."


@dataclass(frozen=True)
class GroupCard:
    name: str
    label: str
    certainty: str
    images: int
    pictures: list[tuple[Thumbnail, str]]  # each with its path


def group_cards(answers: GroupAnswers | None) -> list[GroupCard]:
    """Those without a label first: the surest, with the classes taking turns, or the highest values."""
    if answers is None:
        return []
    target, link = answers.target, link_of(answers.target)
    confidence = target.confidence(answers.probabilities, answers.label)
    order = (answers.probabilities[:, 0] if link else confidence).argsort(descending=True, stable=True).numpy()
    order = order[taking_turns(target.strata(answers.label)[order])]
    order = order[np.isin(order, list(answers.given())).argsort(kind="stable")]
    cards = []
    for place in order[:_MOST_GROUPS]:
        label, certainty = answers.label[place], ""
        if answers.pooling.evidence and link:
            certainty = link.scale.shown_between(*map(float, link.interval(answers.probabilities[place, 0])))
        elif answers.pooling.evidence:
            certainty = f"{confidence[place]:.0%} sure"
        batch = answers.images.batch(answers.telling[place])
        pictures = [
            (Thumbnail.of(whole_picture(batch, number), _SHORT_SIDE), answers.images.ids[image])
            for number, image in enumerate(answers.telling[place])
        ]
        name = link.scale.shown(float(label)) if link else ", ".join(target.names(label, answers.classes)) or "none"
        cards.append(GroupCard(answers.names[place], name, certainty, len(answers.members[place]), pictures))
    return cards
