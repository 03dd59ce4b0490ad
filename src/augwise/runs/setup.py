"""All that is settled before a run's first step, for a new run or a resumed one."""

from __future__ import annotations

from dataclasses import dataclass

from augwise.advice.preparation import advice_for_training
from augwise.advice.results import Advice
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError
from augwise.evaluation.scores import Accuracy
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, target_task
from augwise.models.backbones.module import Function
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.runs.claim import catalog_as_recorded, read_as_recorded
from augwise.runs.init_weights import empty_encoder, initial_encoder, starting_point
from augwise.runs.policy_trials import needs_trials, trial_length, try_policies
from augwise.runs.record import DataRecord, RunRecord
from augwise.runs.summaries import describe_run
from augwise.sources import Data, open_catalog, source_fingerprint
from augwise.sources.stylised import with_stylised_copies
from augwise.storage.run import RunFolder
from augwise.training.budget import steps_within
from augwise.training.options import Options
from augwise.training.recipe import choose_recipe, training_policy
from augwise.views.ops import OPS
from augwise.views.policy import AUTO, Policy, for_channels, stylised_source


@dataclass(frozen=True)
class Start:
    record: RunRecord
    options: Options
    machine: Machine
    images: ImageSet
    encoder: Encoder


def new_start(
    data: Data, options: Options, progress: Progress, advice: Advice | None = None, module: Function | None = None
) -> Start:
    machine, catalog = Machine.for_training(options), _catalog(data, options)
    if options.policy != AUTO or advice is not None:
        return _start_under(advice, catalog, options, machine, progress, module)
    advice, sample = advice_for_training(catalog, options, progress)
    start = _start_under(advice, catalog, options, machine, progress, module)
    # From pretrained weights the policy makes no clear difference.
    spec = start.encoder.spec
    if options.init or not needs_trials(spec, advice):
        return start
    # Trials would overrun a budget of time, and the other processes would wait for them in vain.
    if options.minutes is None and machine.processes == 1 and (length := trial_length(start.record.recipe)):
        advice = try_policies(advice, sample, catalog, options, length, machine, progress)
        return _start_under(advice, catalog, options, machine, progress, module)
    progress.notice(
        "policy-for-tiny",
        f"The policy was chosen for tiny at {advice.size} px, and for {spec.backbone} at {spec.size} px another may do "
        "better. Compare this run with one under --policy standard.",
    )
    return start


def _start_under(
    advice: Advice | None,
    catalog: Catalog,
    options: Options,
    machine: Machine,
    progress: Progress,
    module: Function | None,
) -> Start:
    policy = training_policy(options, progress, advice.recommended.policy if advice else None)
    images, encoder = starting_point(catalog, options, policy, machine, progress, module)
    policy = for_channels(policy, images.channels, progress)
    for head in options.heads or ():
        if head in OPS and images.channels not in OPS[head].channels:
            raise InputError(f"On these channels a head for {head} has nothing to learn. Choose other --heads.")
    recipe = choose_recipe(options, policy, encoder, len(images.training_indices), machine, progress)
    _require_enough_for_each(recipe.batch_size, machine)
    if options.minutes is not None:
        steps = steps_within(60 * options.minutes, encoder, images, recipe, machine, progress)
        recipe = recipe.model_copy(update={"steps": steps})
    record = RunRecord(
        options=options,
        recipe=recipe,
        encoder=encoder.spec,
        data=DataRecord.of(images, source_fingerprint(catalog)),
        summary=describe_run(images, encoder, options.init, recipe, machine),
        advice=advice,
        before=_starting_accuracy(encoder, images, options, machine, progress) if options.init else None,
    )
    return Start(record, options, machine, images, encoder)


def resumed_start(
    data: Data, given: Options, run: RunFolder, progress: Progress, module: Function | None = None
) -> Start:
    record = RunRecord.read(run)
    start = recorded_start(data, record, record.options_to_resume(given), progress, module)
    _require_enough_for_each(record.recipe.batch_size, start.machine)
    if str(start.machine) != record.summary["machine"]:
        progress.notice(
            "other-machine",
            f"The run began on {record.summary['machine']} and goes on with {start.machine}, so its weights will "
            "differ a little from those of a run that never stopped.",
        )
    if not run.checkpoint.exists():
        if run.encoder.exists():
            raise InputError(f"The run in {run.path} is trained, and has no checkpoint. Start from it with --init.")
        start.encoder.load_state_dict(initial_encoder(record.encoder, start.options, start.images, module).state_dict())
    return start


def recorded_start(
    data: Data, record: RunRecord, options: Options, progress: Progress, module: Function | None = None
) -> Start:
    """The record's images, checked to be the same, and its encoder, whose weights are still to be filled in."""
    read = read_as_recorded(options.read, record.augwise)
    catalog = catalog_as_recorded(
        lambda group: _catalog(data, options.model_copy(update={"read": read, "group": group})),
        options.group,
        record.data.source_fingerprint,
    )
    images = images_for(record.encoder, catalog, progress, embedding=False)
    images = with_stylised_copies(images, stylised_source(Policy.parse(record.recipe.policy)), progress)
    record.require_same_data(images)
    spec = record.encoder
    # Only the user's module knows which of its parameters are frozen.
    encoder = empty_encoder(spec, None) if module is None else initial_encoder(spec, options, images, module)
    return Start(record, options, Machine.for_training(options), images, encoder)


def _catalog(data: Data, options: Options) -> Catalog:
    return open_catalog(data, options.labels, options.target, options.group, options.strict, options.read)


def _require_enough_for_each(batch_size: int, machine: Machine) -> None:
    if batch_size < 2 * machine.processes:
        raise InputError(
            f"A batch of {batch_size} leaves some of the {machine.processes} processes fewer than two images. "
            "Use fewer processes, or a larger --batch-size."
        )


def _starting_accuracy(
    encoder: Encoder, images: ImageSet, options: Options, machine: Machine, progress: Progress
) -> Accuracy | None:
    if task := target_task(Embedder.of(encoder, images, machine, progress)):
        before = task.scored(DEFAULT_PROTOCOLS, options.k)[0]
        progress.say(f"Before training: {before.knn:.1%} by nearest neighbours, {before.linear:.1%} by a linear probe.")
        return before
    progress.notice(
        "nothing-to-score", f"Without labels to score, nothing shows whether training improves on {options.init}."
    )
    return None
