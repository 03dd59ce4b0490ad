"""Matplotlib charts as SVG. Users' own words stay out of them: the page sets those as text."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from augwise.diagnosis.results import CurvePoint
from augwise.report.pictures import data_uri

if TYPE_CHECKING:  # Matplotlib is slow to import, and many pages have no chart
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PALETTE = (
    *("#1f6fb2", "#e8850c", "#2e9e44", "#d62f2f", "#8e5fbf", "#8c564b"),
    *("#e573c0", "#17b6c9", "#b2b21c", "#1b2a49", "#ffc48a", "#9ed89a"),
)
NEUTRAL = "#b4b9c0"

History = Sequence[Mapping[str, float]]


def loss_chart(history: History) -> str:
    figure, axes = _curve_axes(history, "Loss")
    epochs = _series(history, "epoch")
    axes.plot(epochs, _series(history, "chance"), color="#6b7280", linestyle="--", label="chance")
    axes.plot(epochs, _series(history, "loss"), color=PALETTE[0], marker=_marker(history), label="loss")
    axes.legend(frameon=False, loc="center right")
    return _svg(figure)


def spread_chart(history: History) -> str:
    figure, axes = _curve_axes(history, "Spread (0 is collapse)")
    for key, label, colour in (("projection_spread", "projections", NEUTRAL), ("spread", "embeddings", PALETTE[0])):
        axes.plot(_series(history, "epoch"), _series(history, key), color=colour, marker=_marker(history), label=label)
    axes.set_ylim(0, 1.05)
    axes.legend(frameon=False, loc="lower right")
    return _svg(figure)


def rank_chart(history: History) -> str:
    figure, axes = _curve_axes(history, "Directions in use")
    axes.plot(_series(history, "epoch"), _series(history, "rank"), color=PALETTE[0], marker=_marker(history))
    axes.set_ylim(0, 1.1 * max(1.0, *_series(history, "rank")))
    return _svg(figure)


def concentration_chart(curve: Sequence[CurvePoint], quoted_delta: float) -> str:
    figure = _figure(4.6, 3.2)
    axes = figure.add_subplot(
        xlabel="delta: augmented distance", ylabel="sigma: share in the main part", ylim=(0, 1.03)
    )
    axes.spines[["top", "right"]].set_visible(False)
    deltas = [point.delta for point in curve]
    lines = axes.plot(deltas, [list(point.classes.values()) for point in curve], color=NEUTRAL, linewidth=1)
    lines[0].set_label("each class")
    axes.plot(deltas, [point.sigma for point in curve], color=PALETTE[0], marker="o", markersize=4, label="the lowest")
    axes.axvline(quoted_delta, color="#6b7280", linestyle=":", label="quoted delta")
    axes.legend(frameon=False, loc="lower right")
    return _svg(figure)


def scatter_chart(points: np.ndarray, colours: Sequence[str]) -> str:
    figure = _figure(5, 5)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.03, 1.03), ylim=(1.03, -0.03))
    axes.set_axis_off()
    axes.scatter(points[:, 0], points[:, 1], c=colours, s=16 if len(points) > 200 else 50, linewidths=0, alpha=0.85)
    return _svg(figure)


def _series(history: History, key: str) -> list[float]:
    return [row[key] for row in history]


def _marker(history: History) -> str:
    return "o" if len(history) < 10 else ""


def _figure(width: float, height: float) -> Figure:
    """With margins of so many inches. A layout engine would draw the chart twice to find them."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(left=0.6 / width, right=1 - 0.15 / width, bottom=0.5 / height, top=1 - 0.3 / height)
    return figure


def _curve_axes(history: History, title: str) -> tuple[Figure, Axes]:
    figure = _figure(3.4, 2.6)
    axes = figure.add_subplot(xlabel="epoch")
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    for before, row in pairwise(history):
        if row["view_size"] != before["view_size"]:
            axes.axvline(before["epoch"], color=NEUTRAL, linestyle=":", linewidth=1)
    return figure, axes


def _svg(figure: Figure) -> str:
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.hashsalt": "augwise"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri(buffer.getvalue(), "image/svg+xml")
