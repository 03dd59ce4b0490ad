"""A diagnosis. What could not be computed is None or empty, and `gaps` says why."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

from augwise.theory import Bound


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Sample(_Frozen):
    images: int
    available: int
    views: int  # of each image, itself included
    pixel_size: int  # at which distances in pixel space are taken


class Invariance(_Frozen):
    """Distances are root mean squares, as a share of that between different images."""

    movement: float  # of the embedding, when the op is applied
    pixel_movement: float  # the same for raw pixels: near 0 if the op does nothing to this data
    recovery: float  # held-out R^2 of a linear probe for the op's parameter, from 0 to 1


class Cue(_Frozen):
    """What simple statistics of one kind know about a label column. Accuracies are cross-validated."""

    kind: str  # "colour" or "orientation"
    column: str
    alone: float
    encoder: float
    together: float
    noise: float  # half the 95% interval of together - encoder


class Shortcut(_Frozen):
    accuracy: float  # how often an image's nearest neighbour is of its group
    chance: float  # the same for a random image of its class
    groups: int
    images: int


class CurvePoint(_Frozen):
    delta: float
    sigma: float
    exact: bool
    classes: dict[str, float]


class ClassPart(_Frozen):
    sigma: float
    exact: bool
    members: list[str]
    outsiders: list[str]  # the furthest out first


class Misaligned(_Frozen):
    path: str
    distance: float
    views: tuple[int, int]


class ClassPair(_Frozen):
    classes: tuple[str, str]
    cosine: float  # of their centres
    confusion: float  # the share of their images that lie nearer the other's centre
    borderline: tuple[list[str], list[str]]  # of each class, the images most like the other


class Observation(_Frozen):
    topic: str
    text: str
    remedy: str | None = None
    figure: str  # the part of the report that shows it


class Diagnosis(_Frozen):
    policy: str
    sample: Sample
    gaps: list[str] = []
    findings: list[Observation] = []

    alignment: float | None = None
    worst_alignment: float | None = None
    uniformity: float | None = None
    effective_rank: float | None = None
    features: int
    info_nce: tuple[float, float] | None = None
    lipschitz: float | None = None
    invariance: dict[str, Invariance] = {}
    least_aligned: list[Misaligned] = []

    divergence: float | None = None
    sigma: float | None = None
    sigma_exact: bool | None = None
    sigma_unaugmented: float | None = None
    delta: float | None = None
    curve: list[CurvePoint] = []
    main_parts: dict[str, ClassPart] = {}
    bound: Bound | None = None
    closest_classes: list[ClassPair] = []
    cues: list[Cue] = []
    group: Shortcut | None = None
