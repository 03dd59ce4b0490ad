"""What `segment` found, as it is reported."""

from __future__ import annotations

from pydantic import BaseModel

from augwise.drift.results import Drift
from augwise.segmentation.scores import Scores


class Segmentation(BaseModel):
    images: int  # a scene counts as one
    skipped: int
    marked_images: int  # that it learnt from, or tiles
    classes: list[str]
    areas: dict[str, float]  # each class's mean share of an image
    counts: dict[str, int]  # its objects in all images together
    min_area: int  # of an object, in pixels
    separate: list[str]  # the classes whose touching objects are counted apart
    expected: Scores | None  # on marked images that were left out. There is none after drift.
    check: Scores | None  # against the masks that this call did not learn from
    drift: Drift | None
