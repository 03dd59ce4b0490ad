"""Labels that are measurements or grades: what their text means as a number, and back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from augwise.data.imageset import Labels


class Scale(BaseModel):
    """It is stored with a classifier, which reads later labels by it."""

    model_config = ConfigDict(frozen=True)

    unit: str = ""
    grades: dict[str, float] | None = None  # each one's value, the lowest first. None for a number

    @property
    def task(self) -> Literal["number", "grade"]:
        return "number" if self.grades is None else "grade"

    def value_of(self, name: str) -> float:
        return float(name) if self.grades is None else self.grades[name]

    def name_of(self, value: float) -> str:
        """As a cell of a table: the nearest grade, or the number without its unit."""
        if grades := self.grades:
            return min(grades, key=lambda name: abs(grades[name] - value))
        return number_text(value)

    def shown(self, value: float) -> str:
        """A value for a reader, with its unit."""
        return self.name_of(value) if self.grades else self.amount(value)

    def shown_between(self, low: float, high: float) -> str:
        ends = [self.name_of(end) if self.grades else self.rounded(end) for end in (low, high)]
        return " to ".join(dict.fromkeys(ends))

    def amount(self, difference: float) -> str:
        """An error for a reader, with its unit."""
        return f"{self.rounded(difference)} {self.unit or ('grades' if self.grades else '')}".rstrip()

    def amount_between(self, difference: float, low: float, high: float) -> str:
        """The same, with its interval."""
        return f"{self.amount(difference)} ({self.rounded(low)} to {self.rounded(high)})"

    def rounded(self, difference: float) -> str:
        return f"{difference:.2f}" if self.grades else number_text(difference, 3)


@dataclass(frozen=True)
class Numbers(Labels):
    """Whatever knows only classes sees one for each value."""

    scale: Scale

    @classmethod
    def on(cls, scale: Scale, labels: Labels) -> Numbers:
        return cls(labels.classes, labels.codes, scale)

    @cached_property
    def values(self) -> np.ndarray:
        """[image], with NaN for no label."""
        return np.array([*map(self.scale.value_of, self.classes), np.nan])[self.codes]


def number_text(value: float, digits: int = 6) -> str:
    """Without an exponent, and with every digit before the point."""
    digits = max(digits, len(f"{abs(value):.0f}"))
    return np.format_float_positional(value + 0.0, digits, unique=False, fractional=False, trim="-")
