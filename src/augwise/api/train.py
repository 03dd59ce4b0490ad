from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from augwise import distributed
from augwise.advice.results import Advice
from augwise.data.checks import concerns
from augwise.data.sources import Data
from augwise.device import Machine
from augwise.errors import InputError
from augwise.models.backbones.module import Function
from augwise.models.registry import model_name
from augwise.progress import Progress
from augwise.runs.finalize import conclude
from augwise.runs.init_weights import inherit_projector
from augwise.runs.launch import launch
from augwise.runs.record import RunRecord
from augwise.runs.results import RunResults
from augwise.runs.setup import Start, new_start, recorded_start, resumed_start
from augwise.storage.files import write_json
from augwise.storage.run import RunFolder, is_run
from augwise.training.checkpoint import LoaderState
from augwise.training.loop import Listener, fit
from augwise.training.monitor import require_tensorboard, tensorboard_listener
from augwise.training.options import Options, read_options
from augwise.training.recipe import method_settings
from augwise.training.trainer import Trainer


class TrainResult(RunResults):
    out: str
    report: str
    advice: Advice | None = None  # under the policy auto


def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    callback: Listener | None = None,
    **options: Any,
) -> TrainResult:
    """Train an encoder on `data` without its labels, score it, and write the run folder `out`.

    `options` are the flags of `augwise train`, with underscores: method, policy, backbone, init, size,
    epochs or minutes, batch_size, seed and the rest. They win over those of the TOML file `config`.
    `callback` is given each row of `metrics.jsonl` as it is written.
    """
    module = next((options.pop(name) for name in ("init", "backbone") if callable(options.get(name))), None)
    given = read_options(config, options | ({"init": model_name(module)} if module else {}))
    if given.devices > 1 and not distributed.launched():
        if module:
            raise InputError("The processes of `devices` cannot be given a module. Start your script with torchrun.")
        Machine.for_training(given)  # refuses before any process starts
        flags = {"resume": resume, "overwrite": overwrite, "quiet": quiet}
        return TrainResult.model_validate(launch(data, out, given, flags, callback))
    return train_as_given(data, RunFolder(out), given, resume, overwrite, quiet, callback, module=module)


def train_as_given(
    data: Data,
    run: RunFolder,
    given: Options,
    resume: bool,
    overwrite: bool,
    quiet: bool,
    callback: Listener | None = None,
    advice: Advice | None = None,
    module: Function | None = None,
) -> TrainResult:
    """As one process of the job, which may be the only one."""
    with fitted(data, run, given, resume, overwrite, quiet, callback, advice, module) as (
        trainer,
        start,
        position,
        progress,
    ):
        results = conclude(trainer, start.record, position, start.options.k, run, progress)
    return TrainResult(**dict(results), out=str(run.path), report=str(run.report), advice=start.record.advice)


@contextmanager
def fitted(
    data: Data,
    run: RunFolder,
    given: Options,
    resume: bool,
    overwrite: bool,
    quiet: bool,
    callback: Listener | None = None,
    advice: Advice | None = None,
    module: Function | None = None,
) -> Iterator[tuple[Trainer, Start, LoaderState, Progress]]:
    """The run after its last step, with its folder still locked and its job still joined."""
    with Machine.for_training(given).joined(), ExitStack() as held:
        progress, listeners = Progress(quiet or not distributed.is_main_process()), [callback] if callback else []
        starts: list[Start] = []

        def begin() -> tuple[RunRecord, Options]:
            starts.append(start := _claim(data, run, given, resume, overwrite, advice, held, progress, module))
            if start.options.tensorboard:
                listeners.append(held.enter_context(tensorboard_listener(run.tensorboard)))
            return start.record, start.options

        record, options = distributed.run_on_rank0(begin)
        start = starts[0] if starts else recorded_start(data, record, options, progress, module)
        trainer = Trainer(start.encoder, start.images, record.recipe, start.machine)
        if distributed.is_main_process():
            _introduce(trainer, start, run, progress)
        yield trainer, start, fit(trainer, run, options.checkpoint_seconds, listeners, progress), progress


def _claim(
    data: Data,
    run: RunFolder,
    given: Options,
    resume: bool,
    overwrite: bool,
    advice: Advice | None,
    held: ExitStack,
    progress: Progress,
    module: Function | None,
) -> Start:
    """Leaves the run's lock in `held`."""
    run.check_usable(resume, overwrite)
    if given.tensorboard:
        require_tensorboard()
    if resume and is_run(run.path):
        held.enter_context(run.locked())
        return resumed_start(data, given, run, progress, module)
    if resume:
        progress.say(f"There is no run in {run.path} to resume, so a new one starts.")
    if given.init and run.path.resolve() in (init := RunFolder(given.init).path.resolve(), init.parent):
        raise InputError(f"--overwrite would delete the weights of --init {given.init}. Choose another --out.")
    method_settings(given)
    start = new_start(data, given, progress, advice, module)
    # Nothing of an earlier run is touched until all that can be refused has passed.
    held.enter_context(run.locked())
    run.check_unclaimed(overwrite)
    run.clear()
    start.record.write(run)
    return start


def _introduce(trainer: Trainer, start: Start, run: RunFolder, progress: Progress) -> None:
    images = start.images
    run.remove_partial_files()
    if images.held_out:
        write_json(run.holdout, "holdout", {"test": [images.ids[index] for index in images.indices("test")]})
    for concern in concerns(images):
        progress.notice(concern)
    progress.table(start.record.summary)
    if not run.checkpoint.exists():
        inherit_projector(trainer.method, start.options.init, progress)
