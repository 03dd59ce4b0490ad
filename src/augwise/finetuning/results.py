"""What a run of `finetune` found."""

from __future__ import annotations

from pydantic import BaseModel

from augwise.finetuning.job import Shipped
from augwise.finetuning.plan import FinetuningPlan
from augwise.prediction.summary import Prediction


class Candidate(BaseModel):
    """A model that could be shipped, on the labels that the student never saw."""

    accuracy: float | None = None
    error: float | None = None  # of a number or a grade: the mean absolute one
    squared_error: float  # of its probabilities, by which the choice is made


class Verdict(BaseModel):
    shipped: Shipped
    reason: str  # as a sentence
    candidates: dict[Shipped, Candidate]


class Finetuning(Verdict, Prediction):
    """With all that `predict` says of the classifier."""

    plan: FinetuningPlan
    policy: str
    taught_labels: int  # that the student learnt from
    held_out_labels: int  # that it never saw. They reached it only where teachers without them agreed
    pseudo_labels: int  # unlabelled images that it learnt the teacher's answer for
    megabytes: float  # of the shipped encoder
    seconds: float = 0.0
