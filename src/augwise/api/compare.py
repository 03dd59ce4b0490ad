from __future__ import annotations

import os
from collections.abc import Sequence

from augwise.classifiers.scoring import Measure, NumberMeasure
from augwise.data.choices import ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.models.registry import ModelLike
from augwise.progress import Progress
from augwise.report.comparison import ranking_sentences, write_comparison
from augwise.result import Result
from augwise.runs.comparison import ComparedModels
from augwise.runs.own_data import open_data_for, task_for
from augwise.runs.results import RunResults
from augwise.sources import Data, LabelsOption
from augwise.storage.outputs import Outputs


class CompareResult(Result):
    out: str
    runs: dict[str, RunResults]  # of the runs of `train`, by the path as given
    models: dict[str, Measure | NumberMeasure] | None = None  # where they were scored on data
    same_data: bool
    summary: list[str]


@documented
def compare(
    runs: Sequence[ModelLike],
    out: str | os.PathLike[str] = "compare.html",
    *,
    data: Data | None = None,
    task: str = "auto",
    size: int | None = None,
    frame: str | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> CompareResult:
    """Put models side by side on one page.

    With `data`, each is scored by the classifier that `predict` would fit. Runs of `train` can also be compared by
    the scores in their folders alone.

    Parameters
    ----------
    runs : list of str, path or nn.Module
        Two or more models.
    out : str or path
        The page to write.
    data : str, path, array or data set, optional
        Labelled images to score the models on. If it is needed and left out, it is the first run's.

    Returns
    -------
    CompareResult
        A `summary` in sentences, the scores of the `models` on `data`, and the stored results of the `runs`.

    Examples
    --------
    >>> result = augwise.compare(["runs/first", "hf:facebook/dinov2-small"], data="images/")
    >>> sentences = result.summary
    """
    path = Outputs(data, labels, overwrite=overwrite).file(out, "--out", ".html")
    progress = Progress(quiet)
    asked = task_for(task)
    compared = ComparedModels.of(runs)
    if data is None and (labels or size or frame or task != "auto" or not compared.all_have_results):
        data = compared.data_of_a_run(progress)
    if data is None:
        entries = compared.stored_entries()
        same_data = compared.trained_on_the_same_data(progress)
    else:
        catalog = open_data_for(compared.first_run, data, labels, target, group, strict, read, progress, task=asked)
        entries = compared.entries_on(catalog, size, frame, Machine.choose(device), progress)
        same_data = True
    summary = ranking_sentences(entries) if same_data else []
    write_comparison(entries, summary, progress.notices, path)
    return CompareResult(
        out=str(path),
        runs={name: report.results for name, report in compared.reports.items()},
        models={name: entry.measure for name, entry in zip(compared.models, entries, strict=True) if entry.measure}
        or None,
        same_data=same_data,
        summary=summary,
        notices=progress.notices,
    )
