"""Advice. Scores are fractions, and no accuracies: they compare policies on one sample."""

from __future__ import annotations

from pydantic import BaseModel


class Difference(BaseModel):
    value: float
    margin: float  # half the 95% interval


class Ranked(BaseModel):
    """With neither labels nor a teacher it has its policy alone."""

    policy: str
    score: float | None = None
    behind: Difference | None = None  # the best score, less this one
    tied: bool | None = None  # with the best
    sigma: float | None = None
    # The augmented distance between classes, over that within them.
    class_distance: float | None = None


class Effect(BaseModel):
    """The score of the best policy with this op, less its score without."""

    op: str
    used: bool
    columns: dict[str, Difference]  # the target first


class Erasure(BaseModel):
    """What an op does to the images, whatever their labels."""

    movement: float  # of the pixels, as a share of the distance between images
    # For each property: the share of its variance between images that becomes noise.
    erases: dict[str, float]


class Trial(BaseModel):
    policy: str
    steps: int  # after which it was dropped, or won
    knn: float  # cross-validated on training images


class Recommendation(BaseModel):
    policy: str
    method: str = "simclr"
    heads: list[str] = []
    reasons: list[str] = []
    command: str = ""


class Guidance(BaseModel):
    """The teacher that stood in for missing labels: by its clusters, or else by spreading the few that there were."""

    model: str
    clusters: int | None = None


class Advice(BaseModel):
    images: int
    available: int
    labelled: int  # of the sampled images, those that were judged by
    teacher: Guidance | None = None
    size: int
    searched: int  # how many policies; 0 if they were given
    ranking: list[Ranked]
    effects: list[Effect] = []
    ops: dict[str, Erasure] = {}
    verified: list[Trial] = []
    recommended: Recommendation
