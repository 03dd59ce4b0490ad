"""What `predict` finds, as it is reported and stored."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from augwise.classifiers.intervals import Estimate
from augwise.evaluation.cross_validation import CrossValidation
from augwise.evaluation.multilabel import MultilabelScores
from augwise.prediction.expectation import Expected


class Band(BaseModel):
    """The cross-validated predictions whose confidence lies in one range."""

    low: float
    high: float
    images: float
    confidence: float
    accuracy: float


class Flagged(BaseModel):
    """In a multi-label task, `label` and `other` are the two answers about one finding."""

    path: str
    label: str  # the predicted one
    confidence: float
    other: str  # the runner-up, or for a doubted label the given one
    other_probability: float


class Validation(BaseModel):
    """What the labels say of a classifier."""

    task: Literal["multiclass", "multilabel"] = "multiclass"
    expected: Expected | None = None  # on the images that have no label
    cross_validation: CrossValidation | None = None  # of a multiclass task
    multilabel: MultilabelScores | None = None  # cross-validated
    calibration: list[Band] = []
    part_weights: dict[str, float] | None = None  # factors on the weights that a joined encoder gives its parts


class Prediction(Validation):
    images: int
    counts: dict[str, int]  # of the predicted labels
    # `expected` is of these very images. Else it is of images like those that the classifier was fitted on.
    expected_here: bool = False
    unfamiliar: int = 0  # images unlike all the labelled ones
    # On the labelled data's own test split.
    test: Estimate | None = None
    test_multilabel: MultilabelScores | None = None
    label_next: list[Flagged] = []
    likely_wrong: list[Flagged] = []
