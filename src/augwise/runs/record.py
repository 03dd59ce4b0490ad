"""`run.json`: what a run was asked and what it chose, which a resumed run must match."""

from __future__ import annotations

import os
from typing import Any

from pydantic import BaseModel

from augwise._version import __version__
from augwise.advice.results import Advice
from augwise.data.imageset import ImageSet
from augwise.errors import InputError
from augwise.evaluation.scores import Accuracy
from augwise.models.spec import EncoderSpec
from augwise.runs.claim import require_same_options
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder, is_run
from augwise.training.options import INCIDENTAL_OPTIONS, Options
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


def record_of(model: object) -> RunRecord | None:
    if isinstance(model, str | os.PathLike) and is_run((run := RunFolder(model)).path):
        return RunRecord.read(run)
    return None
