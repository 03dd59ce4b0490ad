"""The small file beside a table that augwise wrote, which says what its cells cannot."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from augwise.errors import InputError
from augwise.storage.files import read_model, write_json

COMPANION_SUFFIX = ".augwise.json"


class WrittenColumn(BaseModel):
    """`crack, hairline` is one class, and a cell with one finding is still of a multi-label task."""

    classes: list[str]
    multilabel: bool


class Companion(BaseModel):
    columns: dict[str, WrittenColumn] = {}
    notes: dict[str, Any] = {}  # what the labelling page remembers

    @classmethod
    def of(cls, table: Path) -> Companion:
        path = companion_path(table)
        if not (table.is_file() and path.is_file()):
            return cls()
        try:
            return read_model(path, "labels", cls)
        except InputError as error:
            raise InputError(f"{error} Or delete it: the labels themselves are all in {table.name}.") from None

    def save(self, table: Path) -> None:
        write_json(companion_path(table), "labels", self.model_dump(mode="json"))


def companion_path(table: Path) -> Path:
    table = table.resolve()
    return table.with_name(table.name + COMPANION_SUFFIX)
