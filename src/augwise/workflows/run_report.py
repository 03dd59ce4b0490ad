"""A run's `results.json` and `report.html`. The page is made from the folder's files alone."""

from __future__ import annotations

from pathlib import Path

from augwise.evaluation.scores import ColumnScores
from augwise.progress import duration
from augwise.report.figures import Figures
from augwise.report.page import Page, write_page
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder
from augwise.workflows.probing import ScoredResult
from augwise.workflows.run_record import RunRecord


class RunResults(ScoredResult):
    method: str
    policy: str
    backbone: str
    size: int
    batch_size: int
    steps: int
    epochs: float
    train_seconds: float
    images_per_second: float
    loss: float
    chance_loss: float


class _StoredResults(RunResults):
    evaluations: dict[str, dict[str, ColumnScores]] = {}  # noqa: RUF012 (pydantic copies it)


def publish(run: RunFolder, results: RunResults, figures: Figures) -> None:
    earlier = read_model(run.results, "results", _StoredResults).evaluations if run.results.exists() else {}
    write_json(run.figures, "figures", figures.model_dump())
    _write(run, _StoredResults(**dict(results), evaluations=earlier))


def add_evaluation(run: RunFolder, data: str, columns: dict[str, ColumnScores]) -> None:
    with run.locked():
        results = read_model(run.results, "results", _StoredResults)
        _write(run, results.model_copy(update={"evaluations": results.evaluations | {data: columns}}))


def _write(run: RunFolder, results: _StoredResults) -> None:
    write_json(run.results, "results", results.to_dict())
    record = RunRecord.read(run)
    page = Page(
        title=f"An encoder for {Path(record.data.name).name or record.data.name}",
        subtitle=(
            f"{results.method} trained {results.backbone} without labels for {round(results.epochs, 1):g} epochs, "
            f"in {duration(results.train_seconds)} at {results.images_per_second:,.0f} images a second."
        ),
        columns=results.columns,
        figures=read_model(run.figures, "figures", Figures),
        notices=results.notices,
        settings=record.summary,
        history=run.read_metrics(),
        evaluations={data: columns for data, columns in results.evaluations.items() if columns != results.columns},
    )
    write_page(page, run.report)
