"""An experiment's tables as one chart, ours beside the paper's."""

from __future__ import annotations

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from augwise.experiments.design import Gains
from augwise.experiments.results import Reproduction, ResultTable
from augwise.report.charts import PALETTE

_PANEL_WIDTH = 1.9
_LABEL_WIDTH = 2.0
_ROW_HEIGHT = 0.26
_MARGIN = 1.0
_PAPER_COLOUR = "#6b7280"


def chart(result: Reproduction) -> bytes:
    """Levels differ far more between the scales than the claims do, so each column is shown about its first row."""
    heights = [_MARGIN + _ROW_HEIGHT * len(table.rows) for table in result.tables]
    width = _LABEL_WIDTH + _PANEL_WIDTH * max(2.5, *(min(len(table.columns), 5.5) for table in result.tables))
    figure = Figure(figsize=(width, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for part, table in zip(parts, result.tables, strict=True):
        accuracies = any(entry.published for row in table.rows.values() for entry in row.values())
        panels = part.subplots(1, len(table.columns), sharex=accuracies, sharey=True, squeeze=False)[0]
        for axes, column in zip(panels, table.columns, strict=True):
            _draw(axes, table, column)
        panels[0].set_yticks(range(len(table.rows)), list(table.rows), fontsize=9)
        panels[0].set_ylim(len(table.rows) - 0.5, -0.5)
        part.suptitle(f"{table.title}: points more than {next(iter(table.rows))}", x=0.01, ha="left", fontsize=11)
    marks = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_marker() != "None"}
    figure.legend(marks.values(), list(map(str, marks)), loc="outside lower right", ncols=3, frameon=False, fontsize=9)
    return png(figure)


def gain_chart(result: Reproduction, gains: Gains) -> bytes:
    columns = [column for column in gains.columns if column in result.tables[0].columns]
    figure = Figure(figsize=(0.6 + 3.2 * len(columns), 3.7), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    others = [row for row in result.tables[0].rows if row != gains.row]
    for axes, column in zip(panels, columns, strict=True):
        axes.axhline(0, color="#9aa1ab", linewidth=1, zorder=0)
        for other, colour in zip(others, PALETTE, strict=False):
            leads = [
                (epochs, 100 * (table.rows[gains.row][column].ours - table.rows[other][column].ours))
                for epochs, table in zip(gains.epochs, result.tables, strict=True)
                if other in table.rows
            ]
            axes.plot(*zip(*leads, strict=True), "o-", color=colour, markersize=5, label=f"over {other}")
        axes.set(xscale="log", xlabel="epochs")
        axes.set_title(column, fontsize=10)
        axes.set_xticks(gains.epochs, list(map(str, gains.epochs)))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"points that {gains.row} gains")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return png(figure)


def png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, metadata={"Software": "augwise"})
    return buffer.getvalue()


def _draw(axes: Axes, table: ResultTable, column: str) -> None:
    entries, places = [row[column] for row in table.rows.values()], np.arange(len(table.rows))
    axes.set_title(column, fontsize=9)
    axes.axvline(0, color="#dfe3e8", linewidth=1, zorder=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False, labelsize=8)
    if (first := entries[0].published) is not None:
        published = [np.nan if entry.published is None else 100 * (entry.published - first) for entry in entries]
        axes.plot(published, places, "D", color=_PAPER_COLOUR, fillstyle="none", markersize=6, label="the paper")
    seeds = [(100 * (value - entries[0].ours), place) for place, entry in enumerate(entries) for value in entry.seeds]
    axes.plot(*zip(*seeds, strict=True), "|", color=PALETTE[0], alpha=0.6, markersize=9, label="each seed")
    means = [100 * (entry.ours - entries[0].ours) for entry in entries]
    axes.plot(means, places, "o", color=PALETTE[0], markersize=5, label="ours")
