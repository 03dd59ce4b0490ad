"""A training job: what was asked of it, and its run while the folder is locked and the processes are joined."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from augwise import distributed
from augwise.advice.results import Advice
from augwise.data.checks import concerns
from augwise.device import Machine
from augwise.models.backbones.module import Function
from augwise.models.registry import model_name
from augwise.progress import Progress
from augwise.runs.claim import claim
from augwise.runs.init_weights import inherit_projector
from augwise.runs.setup import Start, new_start, recorded_start, resumed_start
from augwise.sources import Data
from augwise.storage.files import write_json
from augwise.storage.run import RunFolder
from augwise.training.checkpoint import Position
from augwise.training.loop import fit
from augwise.training.monitor import Listener, require_tensorboard, tensorboard_listener
from augwise.training.options import Options, read_options
from augwise.training.recipe import method_settings
from augwise.training.trainer import Trainer


@dataclass(frozen=True)
class Request:
    data: Data
    folder: RunFolder
    options: Options
    resume: bool = False
    overwrite: bool = False
    quiet: bool = False
    callback: Listener | None = None
    module: Function | None = None  # the user's own network, which `options.init` only names
    advice: Advice | None = None  # for the policy auto, if the advisor has run already

    @classmethod
    def of(
        cls,
        data: Data,
        out: str | os.PathLike[str],
        config: str | os.PathLike[str] | None,
        resume: bool,
        overwrite: bool,
        quiet: bool,
        callback: Listener | None,
        misspelt: Mapping[str, Any],
        **options: Any,
    ) -> Request:
        """From the arguments of `train`."""
        module = next((options.pop(name) for name in ("init", "backbone") if callable(options[name])), None)
        named = {} if module is None else {"init": model_name(module)}
        given = read_options(config, {**options, **named, **misspelt})
        return cls(data, RunFolder(out), given, resume, overwrite, quiet, callback, module)

    def arguments(self) -> dict[str, Any]:
        """Those with which `train` makes this request again."""
        arguments = self.options.model_dump(mode="json", exclude_unset=True)
        arguments |= {"data": self.data, "out": self.folder.path, "callback": self.callback}
        arguments |= {"resume": self.resume, "overwrite": self.overwrite, "quiet": self.quiet}
        return arguments if self.module is None else arguments | {"init": self.module}


@dataclass(frozen=True)
class Run:
    start: Start
    folder: RunFolder
    trainer: Trainer
    listeners: list[Listener]
    progress: Progress

    def fit(self) -> Position:
        """To the last step, from the checkpoint if there is one."""
        return fit(self.trainer, self.folder, self.progress, self.start.options.checkpoint_seconds, self.listeners)


@contextmanager
def open_run(request: Request) -> Iterator[Run]:
    """Rank 0 claims the folder and settles the run. Any other process builds its own from rank 0's record."""
    machine, folder = Machine.for_training(request.options), request.folder
    with machine.joined(), ExitStack() as held:
        main = distributed.is_main_process()
        progress = Progress(request.quiet or not main)
        settled = cache(partial(_settle, request, held, progress))
        record, options = distributed.run_on_rank0(lambda: (settled().record, settled().options))
        start = settled() if main else recorded_start(request.data, record, options, progress, request.module)
        trainer = Trainer(start.encoder, start.images, record.recipe, start.machine)
        listeners = [request.callback] if request.callback else []
        if main and options.tensorboard:
            listeners.append(held.enter_context(tensorboard_listener(folder.tensorboard)))
        run = Run(start, folder, trainer, listeners, progress)
        if main:
            _introduce(run)
        yield run


def _settle(request: Request, held: ExitStack, progress: Progress) -> Start:
    """Leaves the claim on the folder in `held`."""
    folder, given = request.folder, request.options
    claimed = held.enter_context(claim(folder, folder.settings, request.resume, request.overwrite, progress))
    if given.tensorboard:
        require_tensorboard()
    if claimed.resuming:
        start = resumed_start(request.data, given, folder, progress, request.module)
        claimed.begin()
        return start
    claimed.protect(given.init, "--init")
    method_settings(given)
    start = new_start(request.data, given, progress, request.advice, request.module)
    claimed.begin()
    start.record.write(folder)
    return start


def _introduce(run: Run) -> None:
    start, folder, progress = run.start, run.folder, run.progress
    if (images := start.images).held_out:
        write_json(folder.holdout, "holdout", {"test": [images.ids[index] for index in images.indices("test")]})
    if start.machine.notice:
        progress.notice("machine", start.machine.notice)
    progress.pass_on(concerns(images))
    progress.table(start.record.summary)
    if not folder.checkpoint.exists():
        inherit_projector(run.trainer.method, start.options.init, progress)
