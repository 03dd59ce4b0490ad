"""Write an experiment's files: its results, its figures, and a page of both."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from augwise.experiments.charts import chart, gain_chart
from augwise.experiments.design import Experiment, Maps, Retrieval
from augwise.experiments.pictures import draw
from augwise.experiments.results import Reproduction
from augwise.experiments.runner import Runner
from augwise.experiments.tables import LEGEND, claim_table, score_tables, tally
from augwise.report.figures import Figures
from augwise.report.page import Page, write_html
from augwise.report.pictures import data_uri
from augwise.storage.files import write_bytes, write_json

_PICTURES = {Maps: ("maps", "Embeddings of test images, by t-SNE"), Retrieval: ("retrieval", "Retrieval")}


def publish(result: Reproduction, design: Experiment, runner: Runner, notices: Sequence[str], page: Path) -> list[Path]:
    """Returns the files beside the page."""
    write_json(results := page.with_suffix(".json"), "reproduction", result.model_dump(exclude_defaults=True))
    figures = {
        page.with_suffix(".png"): ("Differences", gain_chart(result, design.gains) if design.gains else chart(result))
    }
    picture = design.picture
    # Scores may have been copied here without their weights.
    if picture and all(runner.workspace.is_complete(run, 0, ()) for run in picture.runs.values()):
        suffix, title = _PICTURES[type(picture)]
        figures[page.with_name(f"{page.stem}-{suffix}.png")] = title, draw(picture, runner)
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
