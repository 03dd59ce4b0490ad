"""A run of `adapt`: its record, `adaptation.json`, and how it is started or resumed."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial

from augwise.adaptation.job import AdaptOptions, Job
from augwise.adaptation.pipeline import Decisions, run_stages
from augwise.adaptation.plan import make_plan
from augwise.adaptation.policy import given_policy
from augwise.adaptation.pretrained import bands_seen
from augwise.adaptation.scoring import Adaptation
from augwise.adaptation.student import StudentData, check_student, student_spec
from augwise.adaptation.survey import survey
from augwise.data.catalog import Catalog
from augwise.data.loading import check_every_file, conversion_from_sample, load_images
from augwise.device import Machine, keep_freed_memory
from augwise.errors import InputError
from augwise.models.registry import ModelLike, as_encoder
from augwise.models.spec import CLOSE_UP
from augwise.progress import Progress
from augwise.report.adaptation import write_adaptation
from augwise.runs.own_data import catalog_as_recorded
from augwise.runs.record import StagedRecord, claim, require_same_options
from augwise.sources import Data, open_catalog, sample_catalog, source_fingerprint
from augwise.storage.files import read_model
from augwise.storage.run import RunFolder

_READING_OPTIONS = {"labels", "target", "group", "read"}
_IMAGES_FOR_BANDS = 16  # a few of them show how many bands all have


class AdaptRecord(StagedRecord, Decisions):
    """`adaptation.json`"""

    format = "adaptation"
    options: AdaptOptions
    results: Adaptation | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> AdaptRecord:
        return read_model(folder.adaptation, cls.format, cls)

    def options_to_resume(self, given: AdaptOptions) -> AdaptOptions:
        """An option that is left out keeps the run's value. One that is given must be the run's."""
        values = given.model_dump(include=given.model_fields_set)
        # Format version 1 did not record how its data was read. The data's fingerprint checks those options.
        unrecorded = _READING_OPTIONS - self.options.model_fields_set
        adopted = {name: values.pop(name) for name in unrecorded & values.keys()}
        asked = self.options.model_dump()
        for options in (values, asked):
            options["from"] = options.pop("model", None)
        method = self.plan.recipe.method if self.plan and self.plan.recipe else self.options.method
        require_same_options(values, asked, {"method": method})
        return self.options.model_copy(update=adopted)

    def complete_version_1(self, job: Job) -> None:
        """That format has no plan, and no check of the student. The encoders that such a run has made are final."""
        if self.plan is None and job.adapted_file.exists():
            kept = {"recipe": None, "reason": "An earlier release made this encoder, which is kept as it is."}
            self.plan = make_plan(job, survey(job)).model_copy(update=kept)
        if job.options.student and job.folder.encoder.exists() and self.student_check is None:
            large = as_encoder(job.adapted_file)
            assert self.plan is not None
            check = check_student(job, as_encoder(job.folder.encoder), StudentData(job, self.plan, large))
            self.student_check = check.model_copy(update={"shortfall": None})


def run_adaptation(
    data: Data,
    folder: RunFolder,
    given: AdaptOptions,
    model: ModelLike | None,
    resume: bool,
    overwrite: bool,
    strict: bool,
    machine: Machine,
    progress: Progress,
) -> AdaptRecord:
    """Start the run or resume it, and take it to its end. `model` is what the options only name."""
    started = time.perf_counter()
    with claim(folder, folder.adaptation, resume, overwrite, progress) as claimed:
        claimed.protect(given.model, "--from")
        record = AdaptRecord.read(folder) if claimed.resuming else None
        options = record.options_to_resume(given) if record else given
        open_data = partial(open_catalog, data, options.labels, options.target, strict=strict, progress=progress)
        if record is None:
            catalog = open_data(group=options.group, read=options.read)
        else:
            fingerprint = record.data_fingerprint
            catalog = catalog_as_recorded(open_data, options.group, options.read, record.augwise, fingerprint)
            if source_fingerprint(catalog) != fingerprint:
                raise InputError(
                    f"Cannot resume with other images or labels than {record.data} had. "
                    "Restore them, give the same --labels, --target and --group, or choose another --out."
                )
            if record.results and folder.encoder.exists():
                progress.say(f"The run in {folder.path} is finished already.")
                return record

        job = _job(options, catalog, options.model if model is None else model, folder, machine, progress)
        if record is None:
            record = AdaptRecord(
                options=options,
                data=catalog.name,
                data_fingerprint=source_fingerprint(catalog),
                teacher_fingerprint=job.model.fingerprint(),
            )
        elif not job.model.has_fingerprint(record.teacher_fingerprint):
            raise InputError(
                f"Cannot resume with other weights than {options.model} had. Restore them, or choose another --out."
            )
        record.options = options
        claimed.begin()
        record.complete_version_1(job)
        _carry_out(job, record, started - record.seconds)
        return record


def _carry_out(job: Job, record: AdaptRecord, started: float) -> None:
    save = partial(record.save, job.folder.adaptation, started)
    save()
    results, frozen, adapted = run_stages(job, record, save)
    results = results.model_copy(update={"seconds": time.perf_counter() - started})
    write_adaptation(results, frozen, adapted, job.progress.notices, job.folder.report)
    record.results = results
    record.keep_notices(job.progress)
    save()


def _job(
    options: AdaptOptions, catalog: Catalog, model: ModelLike, folder: RunFolder, machine: Machine, progress: Progress
) -> Job:
    """All that can be refused is refused here, before anything of an earlier run is touched."""
    keep_freed_memory()
    check_every_file(catalog, progress)
    wants_close_up = options.frame == CLOSE_UP
    if wants_close_up and options.student:
        raise InputError("A student cannot find close-ups. Leave out --student or --frame close-up.")
    frame = "whole" if wants_close_up else options.frame
    encoder = as_encoder(model, None, options.size, frame, catalog, progress).with_close_up(None)
    side = encoder.spec.stored_side
    conversion = conversion_from_sample(catalog, side, replace(encoder.spec.conversion, channels=None, reading=None))
    few = load_images(sample_catalog(catalog, _IMAGES_FOR_BANDS), side, Progress(quiet=True), like=conversion)
    bands = bands_seen(encoder, few, options.bands, progress)
    job = Job(options, catalog, encoder, bands, few.conversion, folder, machine, progress)
    if len(job.training_rows) < 2:
        raise InputError(f"{catalog.name} has fewer than two images to learn from. Add more of them.")
    if options.policy:
        given_policy(options.policy, few.channels, progress)
    if options.student:
        student_spec(job)
    return job
