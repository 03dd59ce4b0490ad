from __future__ import annotations

import os

from augwise.data.catalog import Catalog
from augwise.data.choices import ReadChoices, ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.errors import validated
from augwise.finetuning.job import FinetuneOptions
from augwise.finetuning.results import Finetuning
from augwise.models.registry import ModelLike, model_name
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.finetuning import run_finetuning
from augwise.runs.own_data import open_data_for, task_for
from augwise.sources import Data, LabelsOption, label_files
from augwise.sources.ignored import IgnoreOption, with_ignored
from augwise.storage.run import RunFolder
from augwise.views.policy import Policy


class FinetuneResult(Result, Finetuning):
    out: str
    classifier: str
    report: str


@documented
def finetune(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    labels: LabelsOption = None,
    student: str | None = None,
    minutes: float | None = None,
    ship: str | None = None,
    policy: str | os.PathLike[str] | Policy | None = None,
    views: str | None = None,
    size: int | None = None,
    frame: str | None = None,
    ignore: IgnoreOption = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    task: str = "auto",
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    device: str | None = None,
    quiet: bool = False,
) -> FinetuneResult:
    """Train a network on the labels and on `predict`'s answers, under harsh views, so that it holds at other sites.

    `model` is the teacher. The run is an ordinary model, and holds its classifier.

    Parameters
    ----------
    out : str or path
        The run folder. It is a model that every other function takes.
    student : str, optional
        A small timm network to train and ship, such as "convnext_atto.d2_in1k". By default the student is a copy of
        the teacher's network.
    minutes : float, optional
        How much work to do: about what two cores, or a modest GPU, do in so many minutes. By default it is 10, and on
        a GPU 2.5.
    ship : {"student", "both", "teacher"}, optional
        What the run's model is. By default the labels that the student never saw decide. With `resume`, it changes a
        finished run without training again.
    policy : str, path or Policy, optional
        The augmentations. By default they are the harshest under which the classes stay apart.
    views : {"worst", "mean"}, optional
        Learn from the worse of an image's two views, which is the default, or from both.
    resume : bool
        Continue the run in `out`. A finished run only gives its result again.

    Returns
    -------
    FinetuneResult
        `expected` is as in `predict`. `shipped` and `reason` say which model the run holds and why, and `candidates`
        how each did on the held-out labels. `policy` has the views, and `plan.choices` the trials that chose them.
        `classifier` is the file for `fit` and `classifier` in other functions.

    Examples
    --------
    >>> result = augwise.finetune("runs/first", "images/", "runs/tuned", minutes=10)
    >>> model = augwise.load(result.out, classifier=result.classifier)
    """
    progress = Progress(quiet)
    given = {
        "model": model_name(model),
        "minutes": minutes,
        "student": student,
        "ship": ship,
        "policy": policy and str(Policy.parse(policy)),
        "views": views,
        "size": size,
        "frame": frame,
        "seed": seed,
        "labels": tuple(label_files(labels)) or None,
        "task": None if task == "auto" else task,
        "target": target,
        "group": group,
        "read": str(ReadChoices.parse(read)) or None,
    }
    options = validated(FinetuneOptions, {name: value for name, value in given.items() if value is not None}, "option")

    def open_data(own: FinetuneOptions) -> Catalog:
        asked = task_for(own.task, None)
        catalog = open_data_for(model, data, own.labels, own.target, own.group, strict, own.read, progress, task=asked)
        return with_ignored(catalog, ignore, progress)

    folder = RunFolder(out)
    record = run_finetuning(model, open_data, folder, options, resume, overwrite, Machine.choose(device), progress)
    assert record.results is not None
    return FinetuneResult(
        **dict(record.results),
        notices=record.notices,
        notice_codes=list(record.notice_codes),
        out=str(folder.path),
        classifier=str(folder.classifier),
        report=str(folder.report),
    )
