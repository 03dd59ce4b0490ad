"""What `predict` finds, as it is reported."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from augwise.classifiers.metrics import MultilabelScores
from augwise.classifiers.results import AutomaticShare, Validation
from augwise.classifiers.scoring import TestScores
from augwise.drift.results import Drift


class Flagged(BaseModel):
    """In a multi-label task, `label` and `other` are the two answers about one finding."""

    path: str
    label: str  # the likeliest one
    confidence: float
    other: str  # the runner-up, or for a doubted label the given one
    other_probability: float


class Update(BaseModel):
    """How a saved classifier was brought up to date."""

    labels: int  # the new ones
    new_site: bool  # it was moved to these images. Else it is still for images like the old ones.
    validated: bool  # the new labels were enough to say how accurate it is
    drift: Drift  # of these images from the old ones
    added: list[str] = []  # classes that it did not have
    kept: list[str] = []  # classes that got no new label


class LeftOut(BaseModel):
    """Labelled images that are not scored, counted by the reason."""

    outside_test: int = 0  # the data has a test split, and they are in another
    chosen: int = 0  # they are no random sample: their chosen_by says so
    copies: int = 0  # of images that were learnt from


class Prediction(Validation):
    images: int  # that were given a label
    skipped: int = 0  # files that could not be: their rows give the reason
    counts: dict[str, int]  # of the predicted labels
    fitted: bool = False  # the classifier is new. Else it was saved earlier, and so were its scores.
    close_up: str | None = None  # what the classifier looks at, if not the whole image
    update: Update | None = None
    # `expected` is of these very images. Else it is of images like those that the classifier was fitted on.
    expected_here: bool = False
    drift: Drift | None = None  # unless the classifier was fitted on these images
    unfamiliar: int = 0  # images unlike those that it was fitted on
    thresholds: dict[str, float] | None = None
    min_accuracy: float | None = None
    automatic: AutomaticShare | None = None  # what to expect of the answers that are not marked as unsure
    unsure: int | None = None  # the images that are
    # On the labelled data's own test split, or else on the labelled ones among new images.
    test: TestScores | None = None
    test_split: bool = False  # it is the first
    # If it is further from the expected accuracy than chance would take it.
    test_surprise: Literal["above", "below"] | None = None
    left_out: LeftOut | None = None  # of `test`
    test_multilabel: MultilabelScores | None = None
    label_next: list[Flagged] = Field(default_factory=list)
    likely_wrong: list[Flagged] = Field(default_factory=list)
