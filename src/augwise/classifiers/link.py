"""Between the one output of a regression and the value or grade that it stands for, in plain torch that can be traced.

A number is raised to a power, as skewed counts need. A grade is a stretch of a hidden scale, as in an ordered probit.
"""

from __future__ import annotations

from itertools import pairwise
from statistics import NormalDist

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from augwise.data.scale import Scale

HELD = 0.9  # the share of the images whose interval holds their value
_NEVER = 1e6  # an output that no image reaches
_GROWTHS = torch.linspace(-1, 1, 41)
_USUAL_GROWTH = 0.3  # its standard deviation, before any label is seen
_KNOWN_OUTPUTS = 3.0  # beyond so many standard deviations, no label says that the intervals go on growing


class Link(BaseModel):
    """The outputs of the labels that it was made for have a mean of about 0, and a standard deviation of about 1."""

    model_config = ConfigDict(frozen=True)

    scale: Scale
    # Of a number: its output is (value ** power - centre) / spread.
    power: float = 1
    centre: float = 0
    spread: float = 1
    length: float | None = None  # that divides the centred embeddings. Those for grades each get a length of 1
    lowest: float | None = None
    highest: float | None = None
    # Of grades: the output that each should get, and those at which the next begins.
    anchors: list[float] = []
    cuts: list[float] = []
    # An interval reaches this far either way from an output of 0, and by the factor exp(growth) more from one of 1.
    reach: float = 1
    growth: float = 0

    @classmethod
    def of(cls, scale: Scale, values: np.ndarray, power: float = 1) -> Link:
        if scale.grades is not None:
            counts = (values[:, None] == list(scale.grades.values())).sum(axis=0) + 0.5
            anchors = [NormalDist().inv_cdf(share) for share in (counts.cumsum() - counts / 2) / counts.sum()]
            return cls(scale=scale, anchors=anchors, cuts=_midpoints(anchors))
        raised = np.sign(values) * np.abs(values) ** power if len(values) else np.zeros(1)
        link = cls(scale=scale, power=power, centre=raised.mean(), spread=raised.std() or 1, lowest=0, highest=100)
        return link.including(scale, values)

    def including(self, scale: Scale, values: np.ndarray) -> Link:
        """For further labels, which may lie beyond its bounds or be of new grades. The outputs keep their meaning."""
        if scale.grades is None:
            lowest = None if (values < 0).any() else self.lowest
            highest = self.highest if scale.unit == "%" and not (values > 100).any() else None
            return self.model_copy(update={"scale": scale, "lowest": lowest, "highest": highest})
        if scale == self.scale:
            return self
        old, new = self.grades, np.array(list(scale.grades.values()))
        slope = (self.anchors[-1] - self.anchors[0]) / (old[-1] - old[0])
        anchors = (np.interp(new, old, self.anchors) + slope * (new - new.clip(old[0], old[-1]))).tolist()
        return self.model_copy(update={"scale": scale, "anchors": anchors, "cuts": _midpoints(anchors)})

    @property
    def grades(self) -> list[float]:
        """Their values. A number has none."""
        return list((self.scale.grades or {}).values())

    def outputs(self, values: Tensor) -> Tensor:
        if self.grades:
            return _steps(values, _midpoints(self.grades), self.anchors)
        return (_raised(values, self.power) - self.centre) / self.spread

    def values(self, outputs: Tensor) -> Tensor:
        if self.grades:
            return _steps(outputs, self.cuts, self.grades)
        values = _raised(outputs * self.spread + self.centre, 1 / self.power)
        values = values if self.lowest is None else values.clamp(min=self.lowest)
        return values if self.highest is None else values.clamp(max=self.highest)

    def places(self, outputs: Tensor) -> Tensor:
        """Of their grades, from 0."""
        return _steps(outputs, self.cuts, list(range(len(self.grades)))).long()

    def interval(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        half = self.reach * _widening(outputs, self.growth)
        return self.values(outputs - half), self.values(outputs + half)

    def misses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """The `reach` that each output's interval would need, to hold its value."""
        if self.grades:
            between = _midpoints(self.grades)
            first, last = _steps(values, between, [-_NEVER, *self.cuts]), _steps(values, between, [*self.cuts, _NEVER])
        else:  # any output beyond a bound gives that bound
            first = self.outputs(values).masked_fill(_at(values, self.lowest), -_NEVER)
            last = self.outputs(values).masked_fill(_at(values, self.highest), _NEVER)
        return (first - outputs).maximum(outputs - last).clamp(min=0) / _widening(outputs, self.growth)

    def with_cuts_from(self, outputs: Tensor, values: Tensor) -> Link:
        """Each grade is given as often as it occurs. Rounding would seldom give the lowest or the highest.

        `outputs` [image, repeat] are of labels that were left out, and `values` [image] are those labels.
        """
        below = [float((values < between).double().mean()) for between in _midpoints(self.grades)]
        cuts = [
            float(np.quantile(outputs, share, method="hazen")) if 0 < share < 1 else _NEVER * (2 * share - 1)
            for share in below
        ]
        return self.model_copy(update={"cuts": cuts})

    def with_intervals_from(self, outputs: Tensor, values: Tensor) -> Link:
        """By conformal prediction, with a width that may grow with the value (Lei et al. 2018)."""
        link = self.model_copy(update={"growth": 0.0})
        if not self.grades:
            # The likeliest growth, if the misses follow a Laplace distribution.
            widths = _widening(outputs[..., None], _GROWTHS)
            typical = (link.misses(outputs, values[:, None])[..., None] / widths).mean(dim=(0, 1)).clamp(min=1e-6)
            losses = len(values) * (typical * widths).log().mean(dim=(0, 1)) + (_GROWTHS / _USUAL_GROWTH) ** 2 / 2
            link = self.model_copy(update={"growth": float(_GROWTHS[losses.argmin()])})
        # This quantile allows for the one more image that is to come.
        reach = np.quantile(link.misses(outputs, values[:, None]), HELD, axis=0, method="weibull").mean()
        return link.model_copy(update={"reach": float(reach)})


def _raised(values: Tensor, power: float) -> Tensor:
    return values if power == 1 else values.sign() * values.abs() ** power


def _widening(outputs: Tensor, growth: float | Tensor) -> Tensor:
    return (growth * outputs.clamp(-_KNOWN_OUTPUTS, _KNOWN_OUTPUTS)).exp()


def _steps(inputs: Tensor, edges: list[float], levels: list[float] | list[int]) -> Tensor:
    """The level after the last edge that each input exceeds. ONNX has no `bucketize`."""
    found = torch.full_like(inputs, levels[0])
    for edge, level in zip(edges, levels[1:], strict=True):
        found = found.masked_fill(inputs > edge, level)
    return found


def _midpoints(points: list[float]) -> list[float]:
    return [(first + second) / 2 for first, second in pairwise(points)]


def _at(values: Tensor, bound: float | None) -> Tensor:
    return values == (torch.nan if bound is None else bound)
