"""The run folder: its files, who may write to it, and what may be deleted."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from augwise.errors import InputError
from augwise.storage.files import PARTIAL_SUFFIX, require_writable, write_bytes, writing

SETTINGS_FILE = "run.json"
_ADAPTATION_FILE = "adaptation.json"
_FINETUNING_FILE = "finetuning.json"
_STAGES = "stages"
_LOCK_FILE = ".lock"


def is_run(folder: Path) -> bool:
    """Of `train`."""
    return _starts_as(folder / SETTINGS_FILE, "run")


def is_adaptation(folder: Path) -> bool:
    return _starts_as(folder / _ADAPTATION_FILE, "adaptation")


def is_finetuning(folder: Path) -> bool:
    return _starts_as(folder / _FINETUNING_FILE, "finetuning")


def is_any_run(folder: Path) -> bool:
    return is_run(folder) or is_adaptation(folder) or is_finetuning(folder)


def _starts_as(path: Path, kind: str) -> bool:
    try:
        with path.open("rb") as file:
            return f'"augwise.{kind}"'.encode() in file.read(200)
    except OSError:
        return False


class RunFolder:
    """Nothing in the folder depends on where it is, so it can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.settings = self.path / SETTINGS_FILE
        self.adaptation = self.path / _ADAPTATION_FILE  # in a run of `adapt`, in place of the settings
        self.finetuning = self.path / _FINETUNING_FILE  # and in one of `finetune`
        self.lesson = self.path / "lesson.safetensors"  # what its student learns from
        self.classifier = self.path / "classifier.safetensors"
        self.holdout = self.path / "holdout.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.encoder = self.path / "encoder.safetensors"
        self.joined = self.path / "joined.safetensors"  # what a student was distilled from
        self.student = self.path / "student.safetensors"  # also the encoder, if it passed its check
        self.results = self.path / "results.json"
        self.figures = self.path / "figures.json"
        self.scores = self.path / "scores.json"  # in a run of `reproduce`
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"

    def check_usable(self, resume: bool, overwrite: bool) -> None:
        """Refuse a folder in which training would destroy something that the user did not give up."""
        if resume and overwrite:
            raise InputError("--resume continues a run and --overwrite replaces it. Give one of them.")
        require_writable(self.path, "--out")
        if is_any_run(self.path):
            with self.locked():
                self.check_unclaimed(resume or overwrite)
        elif self.path.is_dir() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise InputError(
                f"{self.path} holds files but no augwise run, so it is left alone. Choose a new or empty --out."
            )

    def check_unclaimed(self, allowed: bool) -> None:
        if is_any_run(self.path) and not allowed:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, "
                "replace it with --overwrite, or choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system releases the lock when the process dies."""
        lock = FileLock(self.path / _LOCK_FILE, timeout=0)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another augwise process is using {self.path}. Wait for it, or choose another --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def stage(self, name: str) -> RunFolder:
        """Where a stage of `adapt` or `finetune` that trains a network keeps its checkpoint and its metrics."""
        return RunFolder(self.path / _STAGES / name)

    def remove_partial_files(self) -> None:
        for folder in (self.path, *self.path.glob(f"{_STAGES}/*/")):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

    def clear(self, but: Path | None = None) -> None:
        """Delete what an earlier run wrote, `but` the record that is about to be replaced. A user's files stay."""
        for stage in self.path.glob(f"{_STAGES}/*/"):
            RunFolder(stage).clear()
        results = (self.report, self.results, self.figures, self.scores)
        weights = (self.encoder, self.joined, self.student, self.checkpoint)
        logs = (self.metrics, self.holdout, *self.tensorboard.glob("events.out.tfevents.*"))
        # In another kind of run, a classifier of this name is the user's own.
        finetuned = (self.lesson, self.classifier, self.finetuning) if is_finetuning(self.path) else ()
        for file in (*results, *weights, *logs, *finetuned, self.settings, self.adaptation):
            if file != but:
                file.unlink(missing_ok=True)

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with writing(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):  # a kill can tear the last line
                rows.append(json.loads(line))
        return rows

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after the checkpoint, which are about to run again."""
        kept = [json.dumps(row) + "\n" for row in self.read_metrics() if row["step"] <= step]
        write_bytes(self.metrics, "".join(kept).encode())
