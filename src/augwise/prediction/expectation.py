"""The accuracy to expect on the images that have no label."""

from __future__ import annotations

from pydantic import BaseModel

RANDOM = "random"


class Expected(BaseModel):
    accuracy: float
    low: float
    high: float
    recall: dict[str, float]
    warnings: list[str] = []  # whole sentences
