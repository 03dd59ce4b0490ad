"""A run remembers how it read its data, for resuming and for the later commands that are given both."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from augwise.data.catalog import Catalog
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.reading import Reading
from augwise.data.scale import Scale
from augwise.errors import InputError
from augwise.labels.numbers import AUTO, Asked
from augwise.models.encoder import Encoder
from augwise.models.registry import encoder_file
from augwise.progress import Progress
from augwise.sources import Data, LabelsOption, label_files, open_catalog, source_fingerprint
from augwise.storage.files import read_model
from augwise.storage.run import RunFolder, is_adaptation, is_finetuning, is_run
from augwise.storage.tensors import read_info

_FIRST_RELEASES = "0.1.0"  # both of them


class _OwnData(BaseModel):
    """The little that is needed of a run's record. The records' own classes would import all of training."""

    name: str = Field(validation_alias=AliasChoices(AliasPath("data", "name"), "data"))
    labels: list[str] | str | None = Field(None, validation_alias=AliasPath("options", "labels"))
    group: str | None = Field(None, validation_alias=AliasPath("options", "group"))
    release: str = Field(validation_alias="augwise")


def open_data_for(
    model: object,
    data: Data,
    labels: LabelsOption,
    target: str | None,
    group: str | None,
    strict: bool,
    read: ReadOption,
    progress: Progress,
    *,
    same_holdout: bool = False,
    fit: object = None,
    task: Asked | None = None,
) -> Catalog:
    """As `open_catalog`. If `model` is a run and `data` its own, the run's `--group` applies unless another is given.

    With `same_holdout` the data is split by the rules that the run had, so that it is scored on images it never saw.
    `fit` may be a saved classifier.
    """
    open_data = partial(open_catalog, like=stored_reading(model, fit), task=task, progress=progress)
    own = _own_data(model)
    if own is None or not isinstance(data, str | os.PathLike) or not _is_same_place(own.name, data):
        return open_data(data, labels, target, group, strict, read)
    if same_holdout:
        read = _read_as_recorded(read, own.release)
    tables = [table for table in label_files(own.labels) if table.lower() != "none"]
    if tables and not label_files(labels) and not str(fit).endswith(".safetensors"):
        flags = " ".join(f"--labels {table}" for table in tables)
        progress.notice(
            "run-read-otherwise", f"The run was trained with {flags}. Give that here too, or the scores will differ."
        )
    if group is None and own.group:
        with suppress(InputError):  # these labels may lack the column
            catalog = open_data(data, labels, target, own.group, strict, read)
            progress.notice(
                "group-from-run", f"The run was trained with --group {own.group}, so that applies here too."
            )
            return catalog
        progress.notice(
            "group-missing",
            f"The run was trained with --group {own.group}, which these labels lack, so the scores may be too high. "
            "Add the table that has it with another --labels.",
        )
    return open_data(data, labels, target, group, strict, read)


def catalog_as_recorded(
    open_data: Callable[..., Catalog], group: str | None, read: ReadOption, release: str, fingerprint: str
) -> Catalog:
    """The data of a run that `release` began. `open_data` is `open_catalog`, with all but `group` and `read` given."""
    read = _read_as_recorded(read, release)
    catalog = open_data(group=group, read=read)
    # A run goes on without groups if it began before its column was known as one of groups.
    if group is None and catalog.groups is not None and source_fingerprint(catalog) != fingerprint:
        return open_data(group="none", read=read)
    return catalog


def _read_as_recorded(read: ReadOption, release: str) -> ReadOption:
    """The reading choices under which a run's data gets the groups and the splits that it had in that release."""
    if release != _FIRST_RELEASES:
        return read
    return str(ReadChoices.parse(read).model_copy(update={"rules": "0.1"}))


def stored_reading(model: object, fit: object = None) -> Reading | None:
    """That of the classifier or detector `fit`, or else the model's. Scenes are cut by it before either is loaded."""
    files = [Path(fit).expanduser()] if isinstance(fit, str | os.PathLike) else []
    if isinstance(model, str | os.PathLike):
        files += filter(None, [encoder_file(model)])
    for file in files:
        with suppress(InputError, ValidationError):  # whoever loads it says what is wrong
            reading = Reading.model_validate(read_info(file).get("reading"))
            if fit is not None and file == files[0]:
                return reading.model_copy(update={"refuses_other_channels": True})
            return _of_encoder(reading)
    return _of_encoder(model.spec.reading) if isinstance(model, Encoder) and model.spec.reading else None


def _of_encoder(reading: Reading) -> Reading:
    """It serves any task, and the next one's folders may be classes."""
    return reading.model_copy(update={"refuses_other_channels": False, "grouping": None})


def task_for(task: str, fit: str | os.PathLike[str] | None = None) -> Asked | None:
    """How labels are read under `--task`. If they are for the saved classifier `fit`, that decides."""
    asked = Asked.parse(task)
    if fit is None:
        return asked
    scale = None
    with suppress(InputError, ValidationError, KeyError):  # it has classes, or whoever loads it says what is wrong
        scale = Scale.model_validate(read_info(Path(fit).expanduser())["link"]["scale"])
    if asked.kind != AUTO and (asked.kind != scale.task if scale else asked.is_ordered):
        has = f"a {scale.task}" if scale else "classes"
        raise InputError(f"{fit} gives {has}, which --task cannot change. Leave that out, or fit a new classifier.")
    return asked if asked.read_as else Asked.like(scale)


def _own_data(model: object) -> _OwnData | None:
    if not isinstance(model, str | os.PathLike):
        return None
    folder = RunFolder(model)
    if is_run(folder.path):
        return read_model(folder.settings, "run", _OwnData)
    if is_adaptation(folder.path):
        return read_model(folder.adaptation, "adaptation", _OwnData)
    if is_finetuning(folder.path):
        return read_model(folder.finetuning, "finetuning", _OwnData)
    return None


def _is_same_place(recorded: str, given: str | os.PathLike[str]) -> bool:
    """A relative path was recorded from another working folder, perhaps, so only its end can be compared."""
    place = Path(given).expanduser().resolve()
    own = Path(recorded).expanduser()
    return own.resolve() == place or (bool(own.parts) and place.parts[-len(own.parts) :] == own.parts)
