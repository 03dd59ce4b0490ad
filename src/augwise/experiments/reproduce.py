"""Every experiment by name, and the verb that runs one."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from augwise.adaptation import pretrained
from augwise.device import Machine
from augwise.errors import InputError, MissingDataError, require_within, unknown
from augwise.experiments import adapting, arcl, concentration, finetuning, looc
from augwise.experiments.datasets import DataSets, sources_of
from augwise.experiments.design import SCALES, SUPERVISED, Experiment, Scale
from augwise.experiments.page import publish
from augwise.experiments.results import Reproduction
from augwise.experiments.runner import Runner, probes_by_run, run_experiment
from augwise.experiments.workspace import Workspace
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.record import record_of
from augwise.storage.files import require_writable
from augwise.training.options import flag, read_options

# A new experiment is a function of the scale, and a line here.
EXPERIMENTS: dict[str, tuple[Callable[[Scale], Experiment], str]] = {
    "richness": (concentration.richness, "Does each further op help? Four methods on CIFAR-10 and CIFAR-100"),
    "strength": (concentration.strength, "Does stronger jitter help? Four methods on CIFAR-10 and CIFAR-100"),
    "concentration": (concentration.concentration, "Does concentration predict the error? Ten pairs of ops"),
    "arcl-shift": (arcl.shift, "Does ArCL hold up on shifted domains? Against SimCLR and AAL"),
    "arcl-length": (arcl.length, "Does ArCL's gain come with longer training? With what the theory says must move"),
    "arcl-controls": (arcl.controls, "Does ArCL gain on a plain network, from a finished run, or with another loss?"),
    "arcl-transfer": (arcl.transfer, "Does ArCL transfer better than MoCo? Linear and fine-tuned"),
    "mnist-cifar": (arcl.mnist_cifar, "Does ArCL resist a misleading feature? Against AAL, with 3 to 6 views"),
    "looc-rotation": (looc.rotation, "Does LooC keep the orientation that rotated views erase?"),
    "looc-transfer": (looc.transfer, "Does LooC transfer better than MoCo? Linear, few-shot and retrieval"),
    "looc-heads": (looc.heads, "What does each head of LooC++ add? With corruptions"),
    "adapt-methods": (adapting.methods, "Which method adapts a pretrained model best? SimCLR, ArCL, AAL and LooC"),
    "finetune-views": (finetuning.views, "Does a student hold better elsewhere if it learns from its worst view?"),
}


class NeededData(BaseModel):
    required: bool  # else its columns are left out if it cannot be had
    source: str | None  # a local file or folder, or the name by which it is downloaded


class PlannedRun(BaseModel):
    folder: str
    command: str | None  # None for the supervised run, which `train` does not offer
    done: bool


class ReproduceResult(Result):
    experiments: dict[str, str] | None = None  # with `list`
    data: dict[str, NeededData] | None = None  # with `dry_run`
    runs: list[PlannedRun] | None = None  # with `dry_run`: the first seed's
    results: Reproduction | None = None
    report: str | None = None
    files: list[str] | None = None


def reproduce(
    experiment: str | None = None,
    *,
    scale: str = "cpu",
    out: str | os.PathLike[str] = "reproduced",
    data: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    seeds: int = 3,
    list: bool = False,
    dry_run: bool = False,
    device: str | None = None,
    devices: int = 1,
    quiet: bool = False,
) -> ReproduceResult:
    """Run one of the papers' experiments below `out`, and judge its claims. Called again, it goes on where it was.

    Parameters
    ----------
    experiment : str
        One of the names that `list=True` returns.
    scale : str
        "cpu" for short runs, "long" for 100 epochs of `tiny`, "paper" for the published recipe, or "gpu" for three
        runs of arcl-shift on the paper's network.
    out : str or path
        The folder for the runs and the results.
    data : str or path
        A folder of local copies of the data sets, each as NAME/ or NAME.npz. Without it they are downloaded.
    epochs : int, optional
        The length of the main runs, in place of the scale's. The others keep their proportion to it.
    seeds : int
        The number of seeds where a difference is near the noise. Other runs get one.
    list : bool
        Only name the experiments.
    dry_run : bool
        Only return the runs and the data that they need.
    device : str
        "cpu", "cuda" or "mps". The default is the best one at hand.
    devices : int
        The number of processes that share each run.
    quiet : bool
        Show no progress.

    Returns
    -------
    ReproduceResult
        The scores and the verdict on each claim in `results`, and the path of the `report`.

    Examples
    --------
    >>> found = augwise.reproduce("arcl-shift", out="reproduced")
    >>> [(claim.claim, claim.verdict) for claim in found.results.claims]
    """
    if list:
        return ReproduceResult(experiments={name: about for name, (_, about) in EXPERIMENTS.items()}, notices=[])
    if experiment is None:
        raise InputError(f"Name an experiment: {', '.join(EXPERIMENTS)}. --list describes them.")
    if experiment not in EXPERIMENTS:
        raise unknown("experiment", experiment, EXPERIMENTS)
    if scale not in SCALES:
        raise InputError(
            f"Unknown scale '{scale}'. Give cpu or long for runs of tiny, or paper or gpu for the papers' networks."
        )
    if scale == "gpu" and experiment != "arcl-shift":
        raise InputError(f"The gpu scale is for arcl-shift alone. For {experiment} on a GPU, give --scale paper.")
    chosen = SCALES[scale]
    if epochs is not None:
        require_within("epochs", epochs, 1, 100_000)
        chosen = replace(chosen, epochs=epochs)
    require_within("seeds", seeds, 1, 100)
    copies, folder = None if data is None else Path(data).expanduser(), Path(out).expanduser() / scale
    if copies and not copies.is_dir():
        raise InputError(f"--data {copies} is no folder. Give one that holds each set as NAME/ or NAME.npz.")
    require_writable(folder, "--out")
    machine = Machine.for_training(read_options(None, {"device": device, "devices": devices}))
    design, progress = EXPERIMENTS[experiment][0](chosen), Progress(quiet)
    sets = DataSets(folder / "data", copies, chosen, progress)
    workspace = Workspace(folder / "runs", chosen.seed_spread)
    runner = Runner(workspace, sets, device, devices, progress)
    if dry_run:
        if any((file := sets.made(run.data)) and not file.exists() for run in design.runs()):
            progress.notice(
                "files-not-made-yet",
                f"The runs read files in {sets.folder}, which are made when the experiment starts.",
            )
        planned = _planned(design, workspace, sets)
        return ReproduceResult(data=_needed(design, sets), runs=planned, notices=progress.notices)

    if chosen.is_for_gpus and not machine.accelerated:
        progress.notice(
            "paper-scale-on-cpu",
            f"The {scale} scale is hundreds of epochs a run, and meant for GPUs. On a CPU, give --scale cpu.",
        )
    design = design.without(_missing(design, sets))
    try:
        tables, claims = run_experiment(design, runner, seeds, every_stored=scale == "long")
    except KeyboardInterrupt:
        progress.say("Stopped. The same command goes on from here.")
        raise
    results = Reproduction(
        experiment=experiment,
        scale=scale,
        source=design.source,
        recipe=design.recipe + chosen.caveat(),
        data=sets.sizes,
        trained_by=_trained_by(design, workspace),
        tables=tables,
        claims=claims,
    )
    files = publish(results, design, runner, progress.notices, page := folder / f"{experiment}.html")
    return ReproduceResult(results=results, report=str(page), files=[*map(str, files)], notices=progress.notices)


def _trained_by(design: Experiment, workspace: Workspace) -> list[str]:
    """The runs may be older than this call."""
    records = filter(None, (record_of(workspace.run_folder(run, 0).path) for run in design.runs()))
    return sorted({f"augwise {record.augwise} on {record.summary['machine']}" for record in records})


def _needed(design: Experiment, sets: DataSets) -> dict[str, NeededData]:
    needed = {}
    for name, required in design.data().items():
        if (file := sets.made(name)) and file.exists():
            needed[name] = NeededData(required=required, source=str(file))
        else:
            needed |= {each: NeededData(required=required, source=sets.source(each)) for each in sources_of(name)}
    return needed


def _planned(design: Experiment, workspace: Workspace, sets: DataSets) -> list[PlannedRun]:
    planned, probes = [], probes_by_run(design)
    for run in design.runs():
        folder, data = workspace.run_folder(run, 0).path, sets.made(run.data) or sets.source(run.data) or run.data
        flags = ["--labels", "none"] if run.verb == "adapt" else []
        inputs = [str(data)]
        if run.verb == "finetune":
            inputs, flags = [pretrained.DEFAULT_MODEL, *inputs], ["--labels", str(finetuning.labels_file(sets))]
        for name, value in workspace.options(run, 0).items():
            flags += [flag(name)] if value is True else [flag(name), str(value)]
        command = shlex.join(["augwise", run.verb, *inputs, "--out", str(folder), *flags, "--resume"])
        planned.append(
            PlannedRun(
                folder=str(folder),
                command=None if run.options.get("method") == SUPERVISED else command,
                done=workspace.is_complete(run, 0, probes[run.name(0)]) and not workspace.outdated(run, 0),
            )
        )
    return planned


def _missing(design: Experiment, sets: DataSets) -> set[str]:
    """Every set is fetched before any run starts, so that none fails hours later."""
    missing = set()
    for name, required in sorted(design.data().items(), key=lambda item: not item[1]):
        try:
            sets.ready(name)
        except MissingDataError as error:
            if required:
                raise
            sets.progress.notice("data-missing", f"The columns of {name} are left out. {error}")
            missing.add(name)
    return missing
