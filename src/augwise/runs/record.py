"""What a run was asked and what it chose, in `run.json`, and how its folder is taken to start or to resume it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby, starmap
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from augwise._version import __version__
from augwise.advice.results import Advice
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.errors import InputError
from augwise.evaluation.scores import Accuracy
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress, epochs_text
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder, is_run
from augwise.training.options import INCIDENTAL_OPTIONS, Options, flag
from augwise.training.recipe import Recipe


class DataRecord(BaseModel):
    name: str
    splits: dict[str, int]
    fingerprint: str
    source_fingerprint: str

    @classmethod
    def of(cls, images: ImageSet, source: str) -> DataRecord:
        splits = images.split_counts()
        return cls(name=images.name, splits=splits, fingerprint=images.fingerprint(), source_fingerprint=source)

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in self.splits.items())
        return f"{self.name} ({counts}; fingerprint {self.fingerprint})"


class RunRecord(BaseModel):
    augwise: str = __version__
    options: Options
    recipe: Recipe
    encoder: EncoderSpec
    data: DataRecord
    summary: dict[str, str]
    advice: Advice | None = None  # under the policy auto
    before: Accuracy | None = None  # of the weights of --init

    @classmethod
    def read(cls, run: RunFolder) -> RunRecord:
        record = read_model(run.settings, "run", cls)
        if record.options.group and "read" not in record.options.model_fields_set:
            # Version 1 balanced a grouped hold-out by the labels, even while some images had none.
            record.options = record.options.model_copy(update={"read": "holdout=balanced"})
        return record

    def write(self, run: RunFolder) -> None:
        write_json(run.settings, "run", self.model_dump(mode="json"))

    def options_to_resume(self, given: Options) -> Options:
        """An option that is left out keeps the run's value. One that is given must be the run's."""
        asked = self.options.model_dump(mode="json")
        chosen: dict[str, Any] = self.recipe.model_dump(mode="json") | self.recipe.method_settings
        chosen |= {"backbone": self.encoder.backbone, "size": self.encoder.size, "frame": self.encoder.frame}
        values = given.model_dump(mode="json", include=given.model_fields_set)
        incidental = {name: values.pop(name) for name in INCIDENTAL_OPTIONS if name in values}
        require_same_options(values, asked, chosen)
        return self.options.model_copy(update={"devices": 1} | incidental)

    def require_same_data(self, images: ImageSet) -> None:
        if (found := DataRecord.of(images, self.data.source_fingerprint)).fingerprint != self.data.fingerprint:
            raise InputError(
                f"Cannot resume with other images or labels: the run has {self.data}, not {found}. "
                "Restore the data, or start a new run with another --out."
            )


class StagedRecord(BaseModel):
    """What `adapt` and `finetune` both record. It is saved after each stage."""

    format: ClassVar[str]
    augwise: str = __version__
    data: str
    data_fingerprint: str
    teacher_fingerprint: str  # of the model that it starts from
    seconds: float = 0.0
    notices: Sequence[str] = ()
    notice_codes: Sequence[str] = ()

    def save(self, path: Path, started: float) -> None:
        """`started` lies so far back that the time since includes that of earlier attempts."""
        self.seconds = time.perf_counter() - started
        write_json(path, self.format, self.model_dump(mode="json"))

    def keep_notices(self, progress: Progress) -> None:
        self.notices = progress.notices
        self.notice_codes = [notice.code for notice in progress.notices]


def record_of(model: object) -> RunRecord | None:
    if isinstance(model, str | os.PathLike) and is_run((run := RunFolder(model)).path):
        return RunRecord.read(run)
    return None


@dataclass
class Claim:
    """A resumed run is locked at once. A new one is locked by `begin`, once all that can be refused has passed."""

    folder: RunFolder
    record_file: Path  # which of the folder's files says what the run is
    resuming: bool
    overwrite: bool
    _held: ExitStack

    def protect(self, model: str | None, option: str) -> None:
        """Refuse to start a new run in the folder that holds the model to start from."""
        if model is None or self.resuming:
            return
        place = RunFolder(model).path.resolve()
        if self.folder.path.resolve() in (place, place.parent):
            raise InputError(f"--overwrite would delete the weights of {option} {model}. Choose another --out.")

    def begin(self) -> None:
        """From here on the folder is written to."""
        if not self.resuming:
            self._held.enter_context(self.folder.locked())
            self.folder.check_unclaimed(self.overwrite)  # another process may have come first
            self.folder.clear(but=self.record_file)
        self.folder.remove_partial_files()


@contextmanager
def claim(folder: RunFolder, record_file: Path, resume: bool, overwrite: bool, progress: Progress) -> Iterator[Claim]:
    folder.check_usable(resume, overwrite)
    resuming = resume and record_file.exists()
    with ExitStack() as held:
        if resuming:
            held.enter_context(folder.locked())
        else:
            folder.check_unclaimed(overwrite)
            if resume:
                progress.say(f"There is no run in {folder.path} to resume, so a new one starts.")
        try:
            yield Claim(folder, record_file, resuming, overwrite, held)
        except KeyboardInterrupt:
            progress.say("Stopped. What is finished is kept. To go on, give the command again with --resume.")
            raise


def require_same_options(given: Mapping[str, Any], asked: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """An option that is given to a resumed run must be what the run was `asked`, or what it has `chosen` itself."""
    differences = []
    for name, value in given.items():
        own = chosen.get(name, asked[name])
        if value not in (None, asked[name], own):
            differences.append(f"{flag(name)} is {'not set' if own is None else own} in the run, not {value}")
    if differences:
        raise InputError(
            f"Cannot resume with other settings: {'; '.join(differences)}. "
            "Leave those options out, or start a new run with another --out."
        )


def describe_data(images: ImageSet) -> str:
    counts = ", ".join(f"{count:,} {split}" for split, count in images.split_counts().items())
    parts = [
        counts + (" (held out by augwise)" if images.held_out else ""),
        f"{len(images.target.classes)} classes" if images.target else "no labels",
        *([f"{len(images.groups.classes):,} groups"] if images.groups else []),
        {1: "gray", 3: "RGB"}.get(images.channels, f"{images.channels} bands"),
    ]
    return f"{images.name}: {'; '.join(parts)}"


def describe_encoder(encoder: Encoder) -> str:
    spec, parameters = encoder.spec, sum(parameter.numel() for parameter in encoder.parameters())
    stem = " with a small stem" if spec.small_stem else ""
    heads = f" and last stages for {'+'.join(spec.heads)}" if spec.heads else ""
    return f"{spec.backbone}{stem}{heads} at {spec.size} px, {parameters / 1e6:.2g}M weights, {encoder.dim} features"


def _describe_setting(name: str, value: float | list[str]) -> str:
    if isinstance(value, bool):
        return name * value
    if isinstance(value, list):
        return f"{name} {'+'.join(value)}" if value else ""
    return f"{name.replace('_', ' ')} {value:g}"


def _describe_sizes(sizes: tuple[int, ...]) -> str:
    return ", then ".join(f"{size} px" for size, _ in groupby(sizes))


def describe_run(
    images: ImageSet, encoder: Encoder, init: str | None, recipe: Recipe, machine: Machine
) -> dict[str, str]:
    settings = ", ".join(filter(None, starmap(_describe_setting, recipe.method_settings.items())))
    epochs = recipe.steps / (len(images.training_indices) // recipe.batch_size)
    return {
        "data": describe_data(images),
        "method": f"{recipe.method} ({settings})",
        "policy": recipe.policy,
        "backbone": describe_encoder(encoder) + (f", starting from {init}" if init else ""),
        "views": _describe_sizes(recipe.view_sizes)
        + (f"; local views of {_describe_sizes(recipe.local_sizes)}" if recipe.local_sizes else ""),
        "length": f"{epochs_text(epochs)}: {recipe.steps:,} steps of {recipe.batch_size} images",
        "optimiser": f"{recipe.optimizer}, learning rate {recipe.lr:g}, weight decay {recipe.weight_decay:g}",
        "machine": str(machine),
        "seed": str(recipe.seed),
    }
