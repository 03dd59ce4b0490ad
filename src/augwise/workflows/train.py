from __future__ import annotations

import os
from typing import Any

from augwise.data.catalog import Catalog
from augwise.data.checks import concerns
from augwise.data.imageset import ImageSet
from augwise.data.sources import Data, open_catalog, source_fingerprint
from augwise.data.stylised import with_stylised_copies
from augwise.errors import InputError
from augwise.models.encoder import Encoder, save_encoder
from augwise.models.statistics import measure_statistics
from augwise.progress import Progress
from augwise.storage.files import write_json
from augwise.storage.run import RunFolder, is_run
from augwise.training.budget import steps_within
from augwise.training.loop import fit
from augwise.training.machine import Machine
from augwise.training.options import Options, read_options
from augwise.training.recipe import choose_recipe, method_settings, training_policy
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy, for_channels, stylised_source
from augwise.workflows.conclusion import conclude
from augwise.workflows.probing import images_for
from augwise.workflows.run_record import DataRecord, RunRecord
from augwise.workflows.run_report import RunResults
from augwise.workflows.starting_point import inherit_projector, initial_encoder, starting_point
from augwise.workflows.summaries import describe_run


class TrainResult(RunResults):
    out: str
    report: str


def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> TrainResult:
    """Train an encoder on `data` without its labels, score it, and write the run folder `out`.

    `options` are the flags of `augwise train`, with underscores: method, policy, backbone, init, size,
    epochs or minutes, batch_size, seed and the rest. They win over those of the TOML file `config`.
    """
    given, run, progress = read_options(config, options), RunFolder(out), Progress(quiet)
    run.check_usable(resume, overwrite)
    if resume and is_run(run.path):
        with run.locked():
            return _resume(data, given, run, progress)
    if resume:
        progress.say(f"There is no run in {run.path} to resume, so a new one starts.")
    if given.init and run.path.resolve() in (init := RunFolder(given.init).path.resolve(), init.parent):
        raise InputError(f"--overwrite would delete the weights of --init {given.init}. Choose another --out.")
    method_settings(given)
    machine = Machine.choose(given.device, given.precision)
    record, images, encoder = _plan_run(open_catalog(data, given.labels, given.target), given, machine, progress)

    # Nothing of an earlier run is touched until all that can be refused has passed.
    with run.locked():
        run.check_unclaimed(overwrite)
        run.clear()
        record.write(run)
        return _carry_out(Trainer(encoder, images, record.recipe, machine), record, given, run, progress)


def _plan_run(
    catalog: Catalog, options: Options, machine: Machine, progress: Progress
) -> tuple[RunRecord, ImageSet, Encoder]:
    policy = training_policy(options, progress)
    images, encoder = starting_point(catalog, options, policy, machine, progress)
    policy = for_channels(policy, images.channels, progress)
    if images.channels == 1 and "gray" in (options.heads or ()):
        raise InputError("The images have one channel, so a head for gray has nothing to learn. Choose other --heads.")
    recipe = choose_recipe(options, policy, encoder, len(images.training_indices), machine, progress)
    if options.minutes is not None:
        steps = steps_within(60 * options.minutes, encoder, images, recipe, machine, progress)
        recipe = recipe.model_copy(update={"steps": steps})
    summary = describe_run(images, encoder, options.init, recipe, machine)
    record = RunRecord(
        options=options,
        recipe=recipe,
        encoder=encoder.spec,
        data=DataRecord.of(images, source_fingerprint(catalog)),
        summary=summary,
    )
    return record, images, encoder


def _resume(data: Data, given: Options, run: RunFolder, progress: Progress) -> TrainResult:
    record = RunRecord.read(run)
    options = record.options_to_resume(given)
    machine = Machine.choose(options.device, options.precision)
    images = images_for(record.encoder, open_catalog(data, options.labels, options.target), options.strict, progress)
    images = with_stylised_copies(images, stylised_source(Policy.parse(record.recipe.policy)), progress)
    record.require_same_data(images)
    if str(machine) != record.summary["machine"]:
        progress.notice(
            f"The run began on {record.summary['machine']} and goes on with {machine}, which rounds differently."
        )
    has_weights = run.checkpoint.exists()
    if not has_weights and run.encoder.exists():
        raise InputError(f"The run in {run.path} is finished, and has no checkpoint. Start from it with --init.")
    encoder = Encoder(record.encoder) if has_weights else initial_encoder(record.encoder, options, images)
    return _carry_out(Trainer(encoder, images, record.recipe, machine), record, options, run, progress)


def _carry_out(
    trainer: Trainer, record: RunRecord, options: Options, run: RunFolder, progress: Progress
) -> TrainResult:
    images, encoder = trainer.images, trainer.method.encoder
    run.remove_partial_files()
    if images.held_out:
        write_json(run.holdout, "holdout", {"test": [images.ids[index] for index in images.indices("test")]})
    for concern in concerns(images):
        progress.notice(concern)
    if options.init and images.target is not None:
        progress.notice(
            f"'Untrained' means random weights. To score the starting point, run augwise evaluate on {options.init}."
        )
    progress.table(record.summary)
    if not run.checkpoint.exists():
        inherit_projector(trainer.method, options.init, progress)

    position = fit(trainer, run, options.checkpoint_seconds, progress)
    measure_statistics(encoder, images, trainer.machine.device)
    save_encoder(encoder, run.encoder)
    results = conclude(trainer, position, options.k, run, progress)
    return TrainResult(**dict(results), out=str(run.path), report=str(run.report))
