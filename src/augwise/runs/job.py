"""A job of `train`: what was asked, its run while the folder is locked, and the scores and report that end it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from augwise import distributed
from augwise.advice.results import Advice
from augwise.data.checks import concerns
from augwise.device import Machine
from augwise.diagnosis.examine import examine
from augwise.diagnosis.findings import with_findings
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY, with_helpers
from augwise.evaluation.sampling import choose_sample, default_sample
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, Suite
from augwise.models.backbones.module import Function
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, model_name, save_encoder
from augwise.models.statistics import measure_statistics
from augwise.progress import Progress
from augwise.report.diagnosis import diagnosis_figures
from augwise.report.figures import embedding_figures, view_rows
from augwise.report.verdict import against_start
from augwise.runs.init_weights import inherit_projector
from augwise.runs.record import claim
from augwise.runs.results import RunReport, RunResults, StoredResults, publish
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

_QUICK_SHARE = 0.5  # of the images that `diagnose` would look at
_QUICK_VIEWS = 4  # of each image: enough to see what the encoder ignores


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


class TrainResult(RunResults):
    out: str
    report: str
    advice: Advice | None = None  # under the policy auto


def finish_encoder(trainer: Trainer, run: RunFolder) -> Encoder:
    """Rank 0 measures its statistics and saves it, and every process gets that one.

    An encoder that is saved is final, since classifiers may have been fitted on it.
    """
    if distributed.run_on_rank0(run.encoder.exists):
        return distributed.run_on_rank0(lambda: as_encoder(run.encoder))
    encoder = trainer.method.encoder

    def finish() -> dict[str, Tensor]:
        memory = trainer.machine.explaining_memory(f"Images of {encoder.spec.size} px", WHOLE_IMAGE_REMEDY)
        with memory, torch.compiler.set_stance("force_eager"):  # these few passes are not worth compiling for
            measure_statistics(encoder, trainer.images, trainer.machine.device)
        save_encoder(encoder, run.encoder)
        return {name: tensor.cpu() for name, tensor in encoder.state_dict().items()}

    encoder.load_state_dict(distributed.run_on_rank0(finish))
    return encoder


def stored_result(run: Run) -> TrainResult | None:
    """Of a run that is finished, unless it is now asked to score with another `k`."""
    folder, record = run.folder, run.start.record
    if run.start.options.k != record.options.k or not (folder.encoder.exists() and folder.results.exists()):
        return None
    report = RunReport.read(folder)
    if not folder.report.exists():
        report.write()
    run.progress.say(f"The run in {folder.path} is finished already.")
    results = {name: getattr(report.results, name) for name in RunResults.model_fields}
    return TrainResult(**results, out=str(folder.path), report=str(folder.report), advice=record.advice)


def score_and_report(encoder: Encoder, run: Run, position: Position) -> TrainResult:
    """Every process embeds its share of the images, and rank 0 does the rest."""
    start, folder = run.start, run.folder
    suite = Suite(encoder, Embedder.of(encoder, start.images, start.machine, run.progress), start.options.k)
    with_helpers(suite.embed, start.machine)
    results = distributed.run_on_rank0(lambda: _report(suite, run, position))
    return TrainResult(**dict(results), out=str(folder.path), report=str(folder.report), advice=start.record.advice)


def _report(suite: Suite, run: Run, position: Position) -> RunResults:
    trainer, record, progress = run.trainer, run.start.record, run.progress
    images, recipe, encoder, embedder = trainer.images, trainer.recipe, suite.encoder, suite.embedder
    columns = suite.run(DEFAULT_PROTOCOLS).columns
    if record.advice and record.advice.labelled and any(scores.cross_validated for scores in columns.values()):
        progress.notice(
            "policy-saw-labels",
            "The policy was chosen with most of the labels that are cross-validated here, so the scores may be a "
            "little high. A test split of your own avoids that.",
        )
    if record.before and columns:
        sentence, worse = against_start(next(iter(columns.values())), record.before)
        if worse:
            progress.notice("training-gained-nothing", sentence)
    examiner = embedder.at_scale_of(trainer.policy)
    sample = choose_sample(
        images.training_indices,
        images.target,
        int(_QUICK_SHARE * default_sample(examiner.size)),
        recipe.seed,
        images.group_ids,
    )
    diagnosis = examine(examiner, sample, len(images.training_indices), trainer.policy, _QUICK_VIEWS, recipe.seed)
    diagnosis = with_findings(diagnosis, recipe.method_settings.get("heads", ()))

    figures = embedding_figures(images, embedder.features)
    figures.views = view_rows(images, trainer.policy, examiner.size, recipe.seed)
    figures.diagnoses[""] = diagnosis_figures(diagnosis, examiner, sample, recipe.seed)
    last = run.folder.read_metrics()[-1]
    results = RunResults(
        method=recipe.method,
        policy=recipe.policy,
        backbone=encoder.spec.backbone,
        size=embedder.size,
        batch_size=recipe.batch_size,
        steps=position.steps,
        epochs=position.steps / trainer.steps_per_epoch,
        train_seconds=position.seconds,
        images_per_second=position.steps * recipe.batch_size / position.seconds,
        data_wait=position.seconds_waited / position.seconds,
        before=record.before,
        loss=last["loss"],
        chance_loss=last["chance"],
        findings=diagnosis.findings,
        notices=progress.notices,
        **RunResults.score_fields(columns),
    )
    target = images.target_name
    publish(run.folder, StoredResults(**dict(results), target=target, diagnoses={"": diagnosis}), figures)
    return results
