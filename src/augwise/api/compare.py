from __future__ import annotations

import os
from collections.abc import Sequence

from augwise.errors import InputError
from augwise.progress import Progress
from augwise.report.comparison import Entry, ranking_sentences, write_comparison
from augwise.result import Result
from augwise.runs.results import RunReport, RunResults
from augwise.storage.outputs import Outputs
from augwise.storage.run import RunFolder, is_run


class CompareResult(Result):
    out: str
    runs: dict[str, RunResults]  # by the path as given
    same_data: bool
    summary: list[str]


def compare(
    runs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] = "compare.html",
    *,
    overwrite: bool = False,
    quiet: bool = False,
) -> CompareResult:
    """Put finished runs side by side on one page. It reads only their folders."""
    path, progress = Outputs(overwrite=overwrite).file(out, "--out", ".html"), Progress(quiet)
    given = [] if isinstance(runs, str | os.PathLike) else list(dict.fromkeys(os.fspath(run) for run in runs))
    if len(given) < 2:
        raise InputError("There is nothing to compare. Give two or more different run folders.")
    reports = {name: _finished(RunFolder(name)) for name in given}
    same_data = len({report.record.data.source_fingerprint for report in reports.values()}) == 1
    if not same_data:
        progress.notice("These runs differ in their images, splits or labels, so their accuracies do not compare.")

    folders = [report.run.path.resolve().name for report in reports.values()]
    names = folders if len(set(folders)) == len(folders) else given
    entries = [_entry(name, report) for name, report in zip(names, reports.values(), strict=True)]
    summary = ranking_sentences(entries) if same_data else []
    write_comparison(entries, summary, progress.notices, path)
    results = {name: report.results for name, report in reports.items()}
    return CompareResult(out=str(path), runs=results, same_data=same_data, summary=summary, notices=progress.notices)


def _finished(run: RunFolder) -> RunReport:
    if not is_run(run.path):
        raise InputError(f"{run.path} holds no run. Give folders made by augwise train.")
    if not run.results.is_file():
        raise InputError(f"The run in {run.path} is not finished. Finish it with augwise train --resume.")
    return RunReport.read(run)


def _entry(name: str, report: RunReport) -> Entry:
    results = report.results
    diagnosis = results.diagnoses.get("")
    return Entry(
        name,
        report.record.summary,
        results.columns,
        results.evaluations,
        diagnosis,
        report.figures,
        report.run.read_metrics(),
    )
