"""A run's `results.json` and `report.html`. The page is made from the folder's files alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from augwise.advice.results import Advice
from augwise.data.catalog import Catalog
from augwise.diagnosis.results import Diagnosis, Observation
from augwise.errors import AugwiseError
from augwise.evaluation.scores import Accuracy, ScoredResult
from augwise.evaluation.suite import Evaluation
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress, duration, epochs_text
from augwise.report import charts
from augwise.report.advice import advice_sentences, advice_tables, describe_basis
from augwise.report.diagnosis import describe_sample, diagnosis_tables
from augwise.report.figures import DiagnosisFigures, Figures, Rows
from augwise.report.page import Page, write_html
from augwise.report.tables import evaluation_tables
from augwise.report.verdict import verdict
from augwise.runs.record import RunRecord
from augwise.sources import ARRAY_NAME, source_fingerprint
from augwise.storage.files import read_model, write_json
from augwise.storage.outputs import Outputs
from augwise.storage.run import RunFolder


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
    data_wait: float  # the share of the training time in which the network had no batch
    before: Accuracy | None = None  # of the weights of --init
    loss: float
    chance_loss: float
    findings: list[Observation]


class StoredResults(RunResults):
    target: str | None = None  # the main label column
    evaluations: dict[str, Evaluation] = {}  # noqa: RUF012 (pydantic copies it)
    # The one named "" is on the run's own data, under its own policy.
    diagnoses: dict[str, Diagnosis] = {}  # noqa: RUF012


@dataclass
class RunReport:
    run: RunFolder
    record: RunRecord
    results: StoredResults
    figures: Figures

    @classmethod
    def read(cls, run: RunFolder) -> RunReport:
        results, figures = (
            read_model(run.results, "results", StoredResults),
            read_model(run.figures, "figures", Figures),
        )
        return cls(run, RunRecord.read(run), results, figures)

    def name_for(self, catalog: Catalog, used: EncoderSpec) -> str:
        """Names the data, and whatever else makes results on it differ from others."""
        trained, own_name, target = self.record.encoder, self.record.data.name, catalog.target_name
        parts, fingerprint = [catalog.name], source_fingerprint(catalog)
        if fingerprint == self.record.data.source_fingerprint:
            parts = [own_name] + [f"by {target}"] * (target != self.results.target)
        elif target is None and self.results.target is not None:
            parts.append("without labels")
        elif catalog.name in (own_name, ARRAY_NAME):
            parts.append(f"fingerprint {fingerprint[:6]}")
        elif len(catalog.columns) > 1:
            parts.append(f"by {target}")
        if used.size != trained.size:
            parts.append(f"at {used.size} px")
        if used.heads != trained.heads:
            parts.append(f"with heads {'+'.join(used.heads) or 'none'}")
        return ", ".join(parts)

    def add_evaluation(self, name: str, evaluation: Evaluation, neighbours: Rows) -> None:
        earlier = self.results.evaluations.get(name)
        self.results.evaluations[name] = earlier.updated(evaluation) if earlier else evaluation
        if neighbours:
            self.figures.rivals[name] = neighbours

    def add_diagnosis(self, name: str, diagnosis: Diagnosis, figures: DiagnosisFigures) -> None:
        if diagnosis.policy != self.record.recipe.policy:
            name += f", under {diagnosis.policy}"
        name = "" if name == self.record.data.name else name
        self.results.diagnoses[name], self.figures.diagnoses[name] = diagnosis, figures

    def write(self) -> None:
        write_json(self.run.figures, "figures", self.figures.model_dump())
        write_json(self.run.results, "results", self.results.to_dict())
        _write_page(self._page(), self.run.report)

    def _page(self) -> Page:
        results, data = self.results, self.record.data.name
        # The scores that training ended with are shown once, at the top.
        later = {
            name: evaluation.model_copy(update={"columns": {}}) if evaluation.columns == results.columns else evaluation
            for name, evaluation in results.evaluations.items()
        }
        return Page(
            title=f"An encoder for {Path(data).name or data}",
            subtitle=(
                f"{results.method} trained {results.backbone} without labels for {epochs_text(results.epochs)}, "
                f"in {duration(results.train_seconds)} at {results.images_per_second:,.0f} images a second."
            ),
            headline=verdict(results.columns, results.before),
            advice=self.record.advice,
            evaluations={"": Evaluation(columns=results.columns)} | later,
            diagnoses=results.diagnoses,
            figures=self.figures,
            notices=results.notices,
            settings=self.record.summary,
            history=self.run.read_metrics(),
        )


def publish(run: RunFolder, results: StoredResults, figures: Figures) -> None:
    """Resuming a finished run publishes it again, and keeps what was added to it since."""
    if run.results.exists() and run.figures.exists():
        earlier = RunReport.read(run)
        results.evaluations.update(earlier.results.evaluations)
        results.diagnoses.update(earlier.results.diagnoses)
        figures.rivals, figures.diagnoses = earlier.figures.rivals, figures.diagnoses | earlier.figures.diagnoses
    RunReport(run, RunRecord.read(run), results, figures).write()


def own_page(model: object, report: str | os.PathLike[str] | None, outputs: Outputs) -> Path | None:
    """Check `--report`. It may name `model`'s own report, which gains the results, but no other run's."""
    run = RunFolder(model) if isinstance(model, str | os.PathLike) else None
    if report and run and run.results.is_file() and run.report.resolve() == Path(report).expanduser().resolve():
        return Path(report).expanduser()
    return outputs.page(report)


def record_results(
    model: object, change: Callable[[RunReport], None], path: Path | None, page: Callable[[], Page], progress: Progress
) -> str | None:
    """Change `model`'s report if it is a finished run, and write `page` to `path`. Returns the page to look at."""
    runs_page = None
    if isinstance(model, str | os.PathLike) and (run := RunFolder(model)).results.is_file():
        try:
            with run.locked():
                change(report := RunReport.read(run))
                report.write()
            runs_page = run.report
        except AugwiseError as error:  # a run that is read-only or busy must not cost the results
            progress.notice("report-not-updated", f"The run's own report was not updated. {error}")
    # A page of its own must not replace the report that has just gained the same results.
    if path is not None and not (runs_page and path.resolve() == runs_page.resolve()):
        _write_page(page(), path)
    return str(path or runs_page) if path or runs_page else None


def _write_page(page: Page, path: Path) -> None:
    """That of a run, an evaluation or a diagnosis."""
    curves = {"Loss": charts.loss_chart, "Spread": charts.spread_chart, "Directions in use": charts.rank_chart}
    write_html(
        "report.html",
        path,
        page=page,
        advice=page.advice and _advice_section(page.advice),
        curves={name: chart(page.history) for name, chart in curves.items() if page.history},
        tables={name: list(evaluation_tables(evaluation)) for name, evaluation in page.evaluations.items()},
        diagnoses=[_Section(name, found, page.figures.diagnoses[name]) for name, found in page.diagnoses.items()],
    )


def _advice_section(advice: Advice) -> dict[str, object]:
    return {"basis": describe_basis(advice), "sentences": advice_sentences(advice), "tables": advice_tables(advice)}


class _Section:
    """All that the template shows of one diagnosis."""

    def __init__(self, name: str, diagnosis: Diagnosis, figures: DiagnosisFigures) -> None:
        self.name, self.diagnosis, self.figures = name, diagnosis, figures
        self.sample, self.tables = describe_sample(diagnosis), diagnosis_tables(diagnosis)
        self.curve = None if diagnosis.delta is None else charts.concentration_chart(diagnosis.curve, diagnosis.delta)
