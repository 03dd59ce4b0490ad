"""What is said of a number or a grade, in sentences and tables, and its plot of given against predicted values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from augwise.classifiers.link import HELD, Link
from augwise.classifiers.metrics import wilson
from augwise.classifiers.results import ChangeError, ExpectedNumbers, NumberScores
from augwise.data.imageset import evenly_spaced
from augwise.data.scale import Scale, number_text
from augwise.prediction.summary import Prediction
from augwise.report.tables import Cell, Table

_MOST_PLOTTED = 500


def error_sentences(expected: ExpectedNumbers, images: str) -> Iterator[str]:
    scale = expected.scale
    answers = "grades" if scale.grades else "values"
    yield f"Expect the {answers} of {images} to be off by {expected.in_words} on average."
    if expected.exact is not None and expected.kappa is not None:
        yield f"About {expected.exact:.0%} should be exactly right, with a weighted kappa of {expected.kappa:.2f}."
    width = scale.amount(expected.width)
    yield f"Nine in ten should lie between their low and high, which are {width} apart on average."
    yield from expected.warnings


def scored_sentences(test: NumberScores, which: str, scale: Scale) -> Iterator[str]:
    kappa = "" if test.kappa is None else f" The weighted kappa is {test.kappa:.2f}."
    yield (
        f"The {test.test_images:,} {which} are off by {scale.amount_between(test.error, test.low, test.high)} on "
        f"average, and {test.held:.0%} lie within their intervals.{kappa}"
    )
    if wilson(test.held, test.test_images)[1] < HELD:
        yield "That is fewer than nine in ten, so the intervals are too narrow for these images. --update mends them."


def number_tables(prediction: Prediction, scale: Scale) -> Iterator[Table]:
    if counts := prediction.counts:
        rows = {name: [Cell(f"{count:,}", bar=count / prediction.images)] for name, count in counts.items()}
        yield Table(["Grade", "Predicted"], rows)
    if prediction.fitted and prediction.change_errors:
        yield _changes_table(prediction.change_errors, scale)


def _changes_table(changes: dict[str, ChangeError], scale: Scale) -> Table:
    decimals = len(scale.rounded(max(scores.error for scores in changes.values())).partition(".")[2])

    def signed(amount: float) -> str:
        return f"{amount:+z.{decimals}f}"

    rows = {}
    for name, scores in sorted(changes.items(), key=lambda item: -item[1].error):
        rise = scores.rise
        rows[name] = [
            Cell(f"{scores.error:.{decimals}f}"),
            Cell(signed(rise.value), f"{signed(rise.low)} to {signed(rise.high)}", "loss" if rise.low > 0 else "soft"),
            Cell(signed(scores.shift)),
        ]
    images = min(scores.images for scores in changes.values())
    note = (
        f"Each change was tried on at least {images:,} labelled images, with a classifier that had not seen them. "
        "A difference whose interval holds 0 may be chance."
    )
    return Table(["Change to the images", "Error", "Difference", "Values move by"], rows, note)


@dataclass(frozen=True)
class Dot:
    """Places are shares of an axis."""

    given: float
    predicted: float
    images: int
    held: bool  # its interval holds the given value


@dataclass(frozen=True)
class Plot:
    dots: list[Dot]
    ticks: dict[str, float]
    unit: str
    of_grades: bool

    @classmethod
    def of(cls, link: Link, outputs: Tensor, truth: Tensor) -> Plot:
        """From the `outputs` [image] for labels that were not learnt. Equal pairs of grades are one dot."""
        if not link.grades:
            rows = evenly_spaced(truth.argsort().numpy(), _MOST_PLOTTED)
            outputs, truth = outputs[rows], truth[rows]
        values = link.values(outputs)
        ticks = link.scale.grades or _round_ticks(np.concatenate([truth, values]))
        first, last = min(ticks.values()), max(ticks.values())
        given, predicted = (((each - first) / (last - first)).tolist() for each in (truth, values))
        low, high = link.interval(outputs)
        held = ((low <= truth) & (truth <= high)) | bool(link.grades)
        pairs = Counter(zip(given, predicted, held.tolist(), strict=True))
        dots = [Dot(across, up, count, holds) for (across, up, holds), count in pairs.items()]
        places = {name: (value - first) / (last - first) for name, value in ticks.items()}
        return cls(dots, places, link.scale.unit, bool(link.grades))


def _round_ticks(values: np.ndarray) -> dict[str, float]:
    from matplotlib.ticker import MaxNLocator

    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(float(values.min()), float(values.max()))
    return {number_text(tick, 12): float(tick) for tick in ticks}
