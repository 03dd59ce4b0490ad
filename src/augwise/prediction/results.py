from __future__ import annotations

from pydantic import BaseModel

from augwise.evaluation.cross_validation import CrossValidation
from augwise.evaluation.intervals import Estimate
from augwise.prediction.classifier import Band
from augwise.prediction.review import Flagged


class Prediction(BaseModel):
    images: int
    counts: dict[str, int]  # of the predicted labels
    cross_validation: CrossValidation
    calibration: list[Band]
    test: Estimate | None = None  # on the labelled data's own test split
    label_next: list[Flagged] = []
    likely_wrong: list[Flagged] = []
