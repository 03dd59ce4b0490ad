"""An experiment's results as text, as charts beside the paper's figures, as the papers' pictures, and as a page."""

from __future__ import annotations

import io
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from augwise.data.imageset import evenly_spaced
from augwise.data.neighbours import nearest
from augwise.embeddings.chunks import rows_of
from augwise.embeddings.embedder import Embedder
from augwise.experiments.design import Experiment, Gains, Picture
from augwise.experiments.results import CellResult, Reproduction, ResultTable, Verdict
from augwise.experiments.runner import Runner
from augwise.models.registry import as_encoder
from augwise.models.statistics import untrained_baseline
from augwise.report.charts import PALETTE
from augwise.report.figures import Figures
from augwise.report.page import Page, write_html
from augwise.report.pictures import data_uri, view_picture
from augwise.report.tables import Cell, Table
from augwise.report.tsne import tsne
from augwise.storage.files import write_bytes, write_json
from augwise.views.render import render_clean

_PICTURE_TITLES = {"maps": "Embeddings of test images, by t-SNE", "retrieval": "Retrieval"}

LEGEND = "In %: ours, with the standard deviation where there are several seeds, and in brackets the paper's."
_TONES = {"holds": "gain", "within noise": "soft", "does not hold": "loss"}

_PANEL_WIDTH = 1.9
_LABEL_WIDTH = 2.0
_ROW_HEIGHT = 0.26
_MARGIN = 1.0
_PAPER_COLOUR = "#6b7280"

_MAP_POINTS = 1500
_QUERIES = 8
_NEIGHBOURS = 5
_LARGEST_THUMBNAIL = 96
_WRONG = "#c22a2a"


def publish(result: Reproduction, design: Experiment, runner: Runner, notices: Sequence[str], page: Path) -> list[Path]:
    """Returns the files beside the page."""
    write_json(results := page.with_suffix(".json"), "reproduction", result.model_dump(exclude_defaults=True))
    figures = {
        page.with_suffix(".png"): ("Differences", _gain_chart(result, design.gains) if design.gains else _chart(result))
    }
    picture = design.picture
    # Scores may have been copied here without their weights.
    if picture and all(runner.workspace.is_complete(run, 0, ()) for run in picture.runs.values()):
        path = page.with_name(f"{page.stem}-{picture.kind}.png")
        figures[path] = _PICTURE_TITLES[picture.kind], _picture(picture, runner)
    for path, (_, content) in figures.items():
        write_bytes(path, content)
    write_html(
        "experiment.html",
        page,
        page=Page(result.experiment, result.source, [tally(result)], Figures(), notices, {}),
        result=result,
        claims=claim_table(result),
        legend=LEGEND,
        tables=score_tables(result),
        figures={title: data_uri(content, "image/png") for title, content in figures.values()},
    )
    return [results, *figures]


def score_tables(result: Reproduction) -> list[Table]:
    return [
        Table(
            [table.title, *table.columns],
            {name: list(map(_cell, row.values())) for name, row in table.rows.items()},
            _stand_ins(table),
        )
        for table in result.tables
    ]


def claim_table(result: Reproduction) -> Table:
    rows = {c.claim: [Cell(c.verdict, tone=_TONES[c.verdict]), Cell(evidence(c))] for c in result.claims}
    return Table(["Claim", "Verdict", "Difference in points, ± the noise"], rows)


def evidence(claim: Verdict) -> str:
    return claim.evidence + (f". Tied: {'; '.join(claim.ties)}" if claim.ties else "")


def tally(result: Reproduction) -> str:
    holding, noisy, failing = (sum(claim.verdict == verdict for claim in result.claims) for verdict in _TONES)
    return (
        f"Of {len(result.claims)} claims at the {result.scale} scale, {holding} hold{'s' * (holding == 1)}, "
        f"{noisy} {'is' if noisy == 1 else 'are'} within noise, and {failing} do{'es' * (failing == 1)} not hold."
    )


def _cell(entry: CellResult) -> Cell:
    spread = f" ± {100 * statistics.stdev(entry.seeds):.1f}" if len(entry.seeds) > 1 else ""
    return Cell(f"{100 * entry.ours:.1f}{spread}", "" if entry.published is None else f"{100 * entry.published:.1f}")


def _stand_ins(table: ResultTable) -> str:
    first = next(iter(table.rows.values()))
    names = {ours: table.published_columns[ours] for ours in first if ours in table.published_columns}
    names = {ours: theirs for ours, theirs in names.items() if first[ours].published is not None}
    if len(names) == len(first) and len(set(names.values())) == 1:
        return f"The paper's figures are for {next(iter(names.values()))}."
    pairs = "; ".join(f"{theirs.split(', ')[0]} beside {ours}" for ours, theirs in names.items())
    return pairs and f"The paper has other data: {pairs}."


def _chart(result: Reproduction) -> bytes:
    """Levels differ far more between the scales than the claims do, so each column is shown about its first row."""
    heights = [_MARGIN + _ROW_HEIGHT * len(table.rows) for table in result.tables]
    width = _LABEL_WIDTH + _PANEL_WIDTH * max(2.5, *(min(len(table.columns), 5.5) for table in result.tables))
    figure = Figure(figsize=(width, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for part, table in zip(parts, result.tables, strict=True):
        accuracies = any(entry.published for row in table.rows.values() for entry in row.values())
        panels = part.subplots(1, len(table.columns), sharex=accuracies, sharey=True, squeeze=False)[0]
        for axes, column in zip(panels, table.columns, strict=True):
            _draw_column(axes, table, column)
        panels[0].set_yticks(range(len(table.rows)), list(table.rows), fontsize=9)
        panels[0].set_ylim(len(table.rows) - 0.5, -0.5)
        part.suptitle(f"{table.title}: points more than {next(iter(table.rows))}", x=0.01, ha="left", fontsize=11)
    marks = {line.get_label(): line for axes in figure.axes for line in axes.lines if line.get_marker() != "None"}
    figure.legend(marks.values(), list(map(str, marks)), loc="outside lower right", ncols=3, frameon=False, fontsize=9)
    return _png(figure)


def _gain_chart(result: Reproduction, gains: Gains) -> bytes:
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
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, metadata={"Software": "augwise"})
    return buffer.getvalue()


def _draw_column(axes: Axes, table: ResultTable, column: str) -> None:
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


def _picture(picture: Picture, runner: Runner) -> bytes:
    encoders = {name: as_encoder(runner.workspace.run_folder(run, 0).path) for name, run in picture.runs.items()}
    embedders = {name: runner.embedder(encoder, picture.data) for name, encoder in encoders.items()}
    if picture.kind == "retrieval":
        return _png(_retrieval(embedders))
    encoder, embedder = next(zip(encoders.values(), embedders.values(), strict=True))
    untrained = untrained_baseline(encoder, embedder.images, embedder.machine.device)
    return _png(_maps({"untrained": runner.embedder(untrained, picture.data), **embedders}))


def _test_images(embedder: Embedder, most: int) -> np.ndarray:
    """Spread over the classes."""
    images, target = embedder.images, embedder.images.target
    assert target is not None
    test = target.among(images.scored_indices)
    return evenly_spaced(test[target.codes[test].argsort(kind="stable")], most)


def _maps(embedders: dict[str, Embedder]) -> Figure:
    figure = Figure(figsize=(3.3 * len(embedders), 3.9), layout="constrained")
    for axes, (name, embedder) in zip(figure.subplots(1, len(embedders)), embedders.items(), strict=True):
        shown, target = _test_images(embedder, _MAP_POINTS), embedder.images.target
        assert target is not None
        # Before the last layer of `tiny`, which evens out the very directions that a map shows.
        features, few_label_basis = embedder.clean(shown), embedder.few_label_basis
        points = tsne(features if few_label_basis is None else features @ few_label_basis)
        for code, (label, colour) in enumerate(zip(target.classes, PALETTE, strict=False)):
            axes.scatter(*points[target.codes[shown] == code].T, s=7, color=colour, linewidths=0, label=label)
        axes.set_title(name, fontsize=11)
        axes.set_axis_off()
    marks = figure.axes[0].get_legend_handles_labels()
    figure.legend(*marks, loc="outside lower center", ncols=10, frameon=False, markerscale=2.5, fontsize=9,
                  handletextpad=0, columnspacing=0.8)  # fmt: skip
    return figure


def _retrieval(embedders: dict[str, Embedder]) -> Figure:
    first = next(iter(embedders.values()))
    images, queries, bank = first.images, _test_images(first, _QUERIES), first.images.training_indices
    assert images.target is not None
    codes, columns = images.target.codes, {"image": queries[:, None]}
    for name, embedder in embedders.items():
        found = nearest(embedder.features[queries], rows_of(embedder.features, bank), min(_NEIGHBOURS, len(bank)))[1]
        columns[name] = bank[found.numpy()]
    widths = [indices.shape[1] for indices in columns.values()]
    figure = Figure(figsize=(0.8 * sum(widths), 0.78 * len(queries) + 0.6), layout="constrained")
    parts = figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths, wspace=0.05)[0]
    for part, (name, indices) in zip(parts, columns.items(), strict=True):
        part.suptitle(name, fontsize=11)
        views = render_clean(images.batch(indices.ravel()), min(first.size, _LARGEST_THUMBNAIL))
        others = (codes[indices] != codes[queries][:, None]).ravel()
        for axes, view, other in zip(part.subplots(*indices.shape, squeeze=False).flat, views, others, strict=True):
            axes.imshow(view_picture(view), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=bool(other), color=_WRONG, linewidth=2.5)
    figure.supxlabel("Nearest training images. A red frame marks another class.", fontsize=9)
    return figure
