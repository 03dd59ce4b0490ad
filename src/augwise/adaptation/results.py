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


class UnlabelledComparison(BaseModel):
    """Adapted against frozen, by no label."""

    # By property of the pixels: the share of its variance that an image has in common with its nearest neighbours.
    properties: dict[str, SideBySide]
    # The share of the frozen embedding that differs between the images. None if they are too few.
    spread: float | None = None
    verdict: Literal["likely", "small", "unknown"]


class LabelledScores(Accuracy):
    # The accuracy of `FewLabelClassifier`, by the number of labels drawn at random.
    few_labels: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)


class StudentCheck(BaseModel):
    """The student against the large model, on images of groups that it never saw."""

    agreement: float  # the mean cosine of the two embeddings
    seen_agreement: float | None = None  # the same on images that it learnt from
    balanced_accuracy: dict[str, float] = {}  # where there are labels: of the `student` and of the `large` model
    shortfall: str | None = None  # why the large model was kept; None if the student is the run's encoder


class StudentScores(StudentCheck):
    backbone: str
    size: int
    images_per_second: float
    speedup: float  # over the large model
    joined: LabelledScores | None = None  # of the large model


class Adaptation(LabelledScores):
    """The accuracies, where there are labels, are those of the run's encoder."""

    model: str
    method: str | None = None  # "none" if no network was trained
    reason: str | None = None  # for what was trained
    steps: int | None = None
    size: int | None = None
    policy: str
    parts: list[WeightedPart]
    images: int  # that the projection was fitted on
    available: int
    specialist_size: int  # 0 without a specialist
    seconds: float = 0.0
    worth: UnlabelledComparison
    frozen: LabelledScores | None = None
    train_images: int | None = None
    test_images: int | None = None
    student: StudentScores | None = None
