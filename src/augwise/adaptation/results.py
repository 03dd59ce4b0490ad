"""What an adaptation made, and how it compares with the frozen model. Shares are fractions."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from augwise.evaluation.scores import Accuracy


class WeightedPart(BaseModel):
    name: str
    dim: int
    weight: float


class SideBySide(BaseModel):
    frozen: float
    adapted: float


class Worth(BaseModel):
    """Adapted against frozen, by no label."""

    # By property of the pixels: the share of its variance that an image has in common with its nearest neighbours.
    properties: dict[str, SideBySide]
    # The share of the frozen embedding that differs between the images. None if they are too few.
    spread: float | None = None
    verdict: Literal["likely", "small", "unknown"]


class LabelledScores(Accuracy):
    # The accuracy of `predict`'s classifier, by the number of labels drawn at random.
    few_labels: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)


class StudentScores(BaseModel):
    backbone: str
    size: int
    images_per_second: float
    speedup: float  # over the joined encoder
    agreement: float  # the mean cosine of the two embeddings, on images that the student did not learn from
    joined: LabelledScores | None = None  # what it was distilled from


class Adaptation(LabelledScores):
    """The accuracies, where there are labels, are those of the run's encoder."""

    model: str
    policy: str
    parts: list[WeightedPart]
    images: int  # that the teacher saw, besides those it is scored on
    available: int
    specialist_size: int
    seconds: float
    worth: Worth
    frozen: LabelledScores | None = None
    train_images: int | None = None
    test_images: int | None = None
    student: StudentScores | None = None
