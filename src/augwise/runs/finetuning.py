"""A run of `finetune`: its record, `finetuning.json`, and how it is started or resumed."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from augwise.adaptation.plan import work_in
from augwise.adaptation.policy import given_policy
from augwise.classifiers.targets import labels_of
from augwise.data.catalog import Catalog
from augwise.device import Machine, keep_freed_memory
from augwise.errors import InputError
from augwise.finetuning.job import FinetuneOptions, Job
from augwise.finetuning.lesson import Labelled
from augwise.finetuning.pipeline import Decisions, run_stages
from augwise.finetuning.plan import Start
from augwise.finetuning.results import Finetuning
from augwise.models.framing import ONE_SQUARE
from augwise.models.registry import ModelLike, as_encoder
from augwise.models.spec import CLOSE_UP
from augwise.prediction import paths
from augwise.prediction.decisions import AS_IT_IS
from augwise.prediction.framing import framed_for_labels
from augwise.prediction.group_answers import are_answered
from augwise.prediction.groups import fit_with_groups
from augwise.prediction.summary import summarise
from augwise.progress import Progress
from augwise.report.finetuning import write_finetuning
from augwise.runs.record import StagedRecord, claim, require_same_options
from augwise.sources import source_fingerprint
from augwise.storage.files import read_model
from augwise.storage.run import RunFolder
from augwise.views.draw import shuffled

# Unlabelled images that the default time is spent on. The student would not see more, and each must be embedded.
_UNLABELLED_ON_CPU = 3000
_UNLABELLED_ON_ACCELERATOR = 30_000
_FEWEST_UNLABELLED = 600


class FinetuneRecord(StagedRecord, Decisions):
    """`finetuning.json`"""

    format = "finetuning"
    options: FinetuneOptions
    results: Finetuning | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> FinetuneRecord:
        return read_model(folder.finetuning, cls.format, cls)

    def resume_with(self, given: FinetuneOptions, progress: Progress) -> None:
        """An option that is left out keeps the run's value. Only what is shipped may change, which trains nothing."""
        values = given.model_dump(include=given.model_fields_set - {"model", "ship"})
        require_same_options(values, self.options.model_dump(), {})
        if given.ship not in (None, self.options.ship):
            if self.verdict and self.verdict.shipped != given.ship:
                progress.notice(
                    "other-model-shipped",
                    "The run now holds another model, which classifiers that were fitted on it before do not suit. "
                    f"--resume --ship {self.verdict.shipped} brings theirs back.",
                )
            self.options = self.options.model_copy(update={"ship": given.ship})
            self.verdict = self.results = None


def run_finetuning(
    model: ModelLike,
    open_data: Callable[[FinetuneOptions], Catalog],
    folder: RunFolder,
    given: FinetuneOptions,
    resume: bool,
    overwrite: bool,
    machine: Machine,
    progress: Progress,
) -> FinetuneRecord:
    """Start the run or resume it, and take it to its end. `model` is what the options only name."""
    started = time.perf_counter()
    with claim(folder, folder.finetuning, resume, overwrite, progress) as claimed:
        claimed.protect(given.model, "MODEL")
        record = FinetuneRecord.read(folder) if claimed.resuming else None
        if record:
            record.resume_with(given, progress)
        options = record.options if record else given
        catalog = open_data(options)
        paths.FitSource(options.labels).require_labels(catalog)
        if record and source_fingerprint(catalog) != record.data_fingerprint:
            raise InputError(
                f"Cannot resume with other images or labels than {record.data} had. "
                "Restore them, or give --overwrite to learn from these."
            )
        if record and record.results and folder.encoder.exists() and folder.classifier.exists():
            progress.say(f"The run in {folder.path} is finished already.")
            return record

        start, labelled = _start(model, options, catalog, folder, machine, progress)
        fingerprint = start.job.teacher.fingerprint()
        record = record or FinetuneRecord(
            options=options,
            data=catalog.name,
            data_fingerprint=source_fingerprint(catalog),
            teacher_fingerprint=fingerprint,
        )
        if fingerprint != record.teacher_fingerprint:
            raise InputError(f"Cannot resume with another MODEL than {options.model}. Give it, or another --out.")
        claimed.begin()
        _carry_out(start, labelled, record, started - record.seconds)
        return record


def _start(
    model: ModelLike,
    options: FinetuneOptions,
    catalog: Catalog,
    folder: RunFolder,
    machine: Machine,
    progress: Progress,
) -> tuple[Start, Labelled]:
    """All that can be refused is refused here, before anything of an earlier run is touched."""
    keep_freed_memory()
    if options.student and options.ship == "both":
        raise InputError("--student asks for a small model, and --ship both for a large one. Leave out one of them.")
    catalog = _usable(catalog, options, machine)
    frame = None if options.frame == CLOSE_UP else options.frame
    opened = as_encoder(model, None, options.size, frame, catalog, progress)
    teacher, images = framed_for_labels(opened, catalog, options.frame, machine, progress)
    labelled = Labelled.of(images)
    if teacher.spec.squares != ONE_SQUARE:
        raise InputError(
            "These images are long strips, which predict looks at square by square, and a student cannot. "
            "Keep the classifier of predict, or give --frame whole to squeeze them."
        )
    if teacher.close_up and options.ship == "student":
        raise InputError("Only the teacher can find the close-ups. Leave out --ship, or give --frame whole.")
    if options.policy:
        given_policy(options.policy, images.channels, progress)
    start = Start.of(Job(options, catalog, teacher, images, folder, machine, progress))
    if are_answered(images):
        _require_labels_of_images(start.job)
    return start, labelled


def _require_labels_of_images(job: Job) -> None:
    pooling = fit_with_groups(job.by_teacher, labels_of(job.images), job.images.groups).classifier.info.pooling
    if pooling and pooling.from_witnesses:
        raise InputError(
            "These labels are of whole groups, and hold for only a few images of each. A network would learn them "
            "for the others too. Keep the classifier of predict, or label single images."
        )


def _usable(catalog: Catalog, options: FinetuneOptions, machine: Machine) -> Catalog:
    """Every labelled image, and as many others outside the test split as the time allows."""
    unlabelled = np.array([name is None for name in next(iter(catalog.columns.values()))])
    usual = _UNLABELLED_ON_ACCELERATOR if machine.accelerated else _UNLABELLED_ON_CPU
    most = max(_FEWEST_UNLABELLED, int(usual * work_in(options.minutes, machine) / work_in(None, machine)))
    others = np.flatnonzero(unlabelled & (np.array(catalog.splits) != "test"))
    kept = np.union1d(np.flatnonzero(~unlabelled), shuffled(others, "unlabelled")[:most])
    return catalog if len(kept) == len(catalog.ids) else catalog.subset(kept.tolist(), labelled=True)


def _carry_out(start: Start, labelled: Labelled, record: FinetuneRecord, started: float) -> None:
    job, folder = start.job, start.job.folder

    save = partial(record.save, folder.finetuning, started)
    save()
    lesson = run_stages(start, labelled, record, save)
    assert record.plan is not None and record.verdict is not None

    # From here on it is an ordinary model, and gets its classifier as in `predict`.
    outcome = paths.Job(job.machine, job.progress, AS_IT_IS, None, 0).learn(as_encoder(folder.encoder), job.catalog)
    outcome.model.save(folder.classifier, folder.path)
    prediction = summarise(outcome.predicted, outcome.learnt, outcome.model.encoder.describe_framing())
    results = Finetuning(
        **dict(record.verdict),
        **dict(prediction),
        plan=record.plan,
        policy=record.plan.recipe.policy,
        taught_labels=len(lesson.taught),
        held_out_labels=len(lesson.held_out),
        pseudo_labels=len(lesson.rows) - len(lesson.taught),
        megabytes=folder.encoder.stat().st_size / 1e6,
        seconds=time.perf_counter() - started,
    )
    write_finetuning(results, outcome.embedder.seen, job.progress.notices, folder.report)
    record.results = results
    record.keep_notices(job.progress)
    save()
