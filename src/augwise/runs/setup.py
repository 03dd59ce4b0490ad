"""All that is settled before a run's first step, for a new run or a resumed one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from augwise.advice.advisor import run_trial
from augwise.advice.preparation import advice_for_training
from augwise.advice.results import Advice, Recommendation
from augwise.advice.scoring import SAFEST, STANDARD, label_columns
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.errors import InputError
from augwise.evaluation.scores import Accuracy
from augwise.evaluation.suite import DEFAULT_PROTOCOLS, target_task
from augwise.models.backbones.module import Function
from augwise.models.backbones.tiny import TINY
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.runs.init_weights import empty_encoder, initial_encoder, prepare
from augwise.runs.own_data import catalog_as_recorded
from augwise.runs.record import DataRecord, RunRecord, describe_run
from augwise.sources import Data, open_catalog, source_fingerprint
from augwise.sources.stylised import with_stylised_copies
from augwise.storage.run import RunFolder
from augwise.training.budget import steps_within
from augwise.training.options import Options
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import AUTO, Policy, stylised_source, suited

# For a run that the proxy model was not fitted to, the policy auto tries a few policies with the run's own network.
_TRIAL_SHARE = 20  # a trial sees a twentieth of the images that the run will see
_LARGEST_TRIAL_SHARE = 3  # or up to a third of them, if it needs that many for its steps
_TRIAL_STEPS = 500  # after so many the order of policies is mostly settled
_TRIAL_BATCH_SIZE = 32  # the smallest that leaves a view enough negatives
_FEWEST_TRIAL_STEPS = 160  # a shorter trial tells nothing
# Clusters are not the user's classes, so by them a smaller lead does not overrule the advice.
_CLEAR_LEAD = 0.01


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
    machine = Machine.for_training(options)
    catalog = open_catalog(data, options.labels, options.target, options.group, options.strict, options.read)

    def start_under(advice: Advice | None) -> Start:
        advised = advice.recommended.policy if advice else None
        encoder, images, recipe = prepare(catalog, options, machine, progress, advised, module)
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

    if options.policy != AUTO or advice is not None:
        return start_under(advice)

    advice, sample = advice_for_training(catalog, options, progress)
    start = start_under(advice)
    # From pretrained weights the policy makes no clear difference.
    spec = start.encoder.spec
    if options.init or not _needs_trials(spec, advice):
        return start
    # Trials would overrun a budget of time, and the other processes would wait for them in vain.
    if options.minutes is None and machine.processes == 1 and (length := trial_length(start.record.recipe)):
        return start_under(_try_policies(advice, sample, catalog, options, length, machine, progress))
    progress.notice(
        "policy-for-tiny",
        f"The policy was chosen for tiny at {advice.size} px, and for {spec.backbone} at {spec.size} px another may do "
        "better. Compare this run with one under --policy standard.",
    )
    return start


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
    open_data = partial(open_catalog, data, options.labels, options.target, strict=options.strict)
    fingerprint = record.data.source_fingerprint
    catalog = catalog_as_recorded(open_data, options.group, options.read, record.augwise, fingerprint)
    images = images_for(record.encoder, catalog, progress, embedding=False)
    images = with_stylised_copies(images, stylised_source(Policy.parse(record.recipe.policy)), progress)
    record.require_same_data(images)
    spec = record.encoder
    # Only the user's module knows which of its parameters are frozen.
    encoder = empty_encoder(spec, None) if module is None else initial_encoder(spec, options, images, module)
    return Start(record, options, Machine.for_training(options), images, encoder)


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


def _needs_trials(spec: EncoderSpec, advice: Advice) -> bool:
    """Large views are easier to match by colour alone, and a slower network gains less from hard ones."""
    return bool(advice.labelled or advice.teacher) and (spec.backbone != TINY or spec.size > 2 * advice.size)


def trial_length(run: Recipe) -> tuple[int, int] | None:
    """Steps and batch size. None if the run is too short to be worth trials that could tell anything."""
    seen = run.steps * run.batch_size
    each = max(seen // _TRIAL_SHARE, min(_TRIAL_STEPS * _TRIAL_BATCH_SIZE, seen // _LARGEST_TRIAL_SHARE))
    batch_size = min(run.batch_size, max(_TRIAL_BATCH_SIZE, each // _TRIAL_STEPS))
    return (each // batch_size, batch_size) if each >= _FEWEST_TRIAL_STEPS * _TRIAL_BATCH_SIZE else None


def _try_policies(
    advice: Advice,
    sample: ImageSet,
    catalog: Catalog,
    options: Options,
    length: tuple[int, int],
    machine: Machine,
    progress: Progress,
) -> Advice:
    """Between the best scored policy, the standard one and one that keeps colour, on the advice's `sample`."""
    advised = advice.recommended.policy
    steps, batch_size = length
    rivals = (str(suited(each, sample.channels)) for each in (STANDARD, SAFEST))
    policies = list(dict.fromkeys([advised, advice.ranking[0].policy, *rivals]))
    row_of = {name: row for row, name in enumerate(catalog.ids)}
    catalog = catalog.subset([row_of[name] for name in sample.ids], labelled=True)
    # A rate that was given is for the run's batch.
    options = options.model_copy(update={"batch_size": batch_size, "lr": None})
    column = next(iter(label_columns(sample).values()))
    trials = []
    with progress.task(f"Trying {len(policies)} policies", steps * len(policies)) as advance:
        for name in policies:
            encoder, images, recipe = prepare(catalog, options, machine, Progress(quiet=True), name)
            trainer = Trainer(encoder, images, recipe.model_copy(update={"steps": steps}), machine)
            trials.append(run_trial(name, trainer, range(steps), column, advance))
    lead = 0 if advice.labelled else _CLEAR_LEAD
    trials.sort(key=lambda trial: -trial.knn - lead * (trial.policy == advised))
    # The reasons and the heads were those of the advised policy.
    recommended = advice.recommended if trials[0].policy == advised else Recommendation(policy=trials[0].policy)
    return advice.model_copy(update={"verified": trials, "recommended": recommended})
