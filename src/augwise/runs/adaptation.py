"""A run of `adapt`: its record, `adaptation.json`, and the job that a new or a resumed run is given."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from augwise._version import __version__
from augwise.adaptation.job import AdaptOptions, Job
from augwise.adaptation.pipeline import Decisions
from augwise.adaptation.policy import given_policy
from augwise.adaptation.pretrained import bands_seen
from augwise.adaptation.results import Adaptation
from augwise.adaptation.student import student_spec
from augwise.data.catalog import Catalog
from augwise.data.loading import check_every_file, conversion_from_sample, load_images
from augwise.device import Machine, keep_freed_memory
from augwise.errors import InputError
from augwise.models.registry import ModelLike, as_encoder
from augwise.models.spec import CLOSE_UP
from augwise.progress import Progress
from augwise.runs.claim import catalog_as_recorded, claim, read_as_recorded, require_same_options
from augwise.sources import Data, open_catalog, sample_catalog, source_fingerprint
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder

_READING_OPTIONS = {"labels", "target", "group", "read"}
_IMAGES_FOR_BANDS = 16  # a few of them show how many bands all have


class AdaptRecord(Decisions):
    """`adaptation.json`"""

    augwise: str = __version__
    options: AdaptOptions
    data: str
    data_fingerprint: str
    teacher_fingerprint: str  # of the pretrained model
    seconds: float = 0.0
    results: Adaptation | None = None
    notices: list[str] = []  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def read(cls, folder: RunFolder) -> AdaptRecord:
        return read_model(folder.adaptation, "adaptation", cls)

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


@dataclass(frozen=True)
class AdaptRun:
    """While its folder is locked."""

    folder: RunFolder
    record: AdaptRecord
    job: Job | None  # None if the run is finished
    started: float

    @property
    def seconds(self) -> float:
        """With those of earlier attempts."""
        return time.perf_counter() - self.started

    def save(self) -> None:
        self.record.seconds = self.seconds
        write_json(self.folder.adaptation, "adaptation", self.record.model_dump(mode="json"))


@contextmanager
def open_adaptation(
    data: Data,
    folder: RunFolder,
    given: AdaptOptions,
    model: ModelLike | None,
    *,
    resume: bool,
    overwrite: bool,
    strict: bool,
    machine: Machine,
    progress: Progress,
) -> Iterator[AdaptRun]:
    """A new run or a resumed one. `model` is the pretrained model as it was given, which the options only name."""
    started = time.perf_counter()
    with claim(folder, folder.adaptation, resume, overwrite, progress) as claimed:
        claimed.protect(given.model, "--from")
        record = AdaptRecord.read(folder) if claimed.resuming else None
        options = record.options_to_resume(given) if record else given
        read = read_as_recorded(options.read, record.augwise) if record else options.read
        open_data = partial(
            open_catalog, data, options.labels, options.target, strict=strict, read=read, progress=progress
        )
        if record:
            catalog = catalog_as_recorded(open_data, options.group, record.data_fingerprint)
        else:
            catalog = open_data(options.group)
        data_fingerprint = source_fingerprint(catalog)
        if record and record.data_fingerprint != data_fingerprint:
            raise InputError(
                f"Cannot resume with other images or labels than {record.data} had. "
                "Restore them, give the same --labels, --target and --group, or choose another --out."
            )
        if record and record.results and folder.encoder.exists():
            progress.say(f"The run in {folder.path} is finished already.")
            yield AdaptRun(folder, record, None, started)
            return

        job = _job(options, catalog, options.model if model is None else model, folder, machine, progress)
        if record is None:
            record = AdaptRecord(
                options=options,
                data=catalog.name,
                data_fingerprint=data_fingerprint,
                teacher_fingerprint=job.model.fingerprint(),
            )
        elif not job.model.has_fingerprint(record.teacher_fingerprint):
            raise InputError(
                f"Cannot resume with other weights than {options.model} had. Restore them, or choose another --out."
            )
        record.options = options
        claimed.begin()
        run = AdaptRun(folder, record, job, started - record.seconds)
        run.save()
        yield run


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
