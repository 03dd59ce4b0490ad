"""Every change to a table's labels, by which a save from an editor that was opened earlier is merged with later ones.

An editor does not say which version it opened. That version is taken to be the one which the saved file is closest to.
"""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from augwise.labels.table import LabelRow, Rows

_NO_ROW = LabelRow()


class Step(BaseModel):
    version: Literal[1] = 1
    by_page: bool
    rows: dict[str, tuple[LabelRow, LabelRow]]  # by path: before and after


class History:
    """A hidden file beside the table, with a line for each step. Labels are saved without it, if need be."""

    def __init__(self, table: Path) -> None:
        self._table = table
        self.path = table.with_name(f".{table.name}.history")

    def read(self) -> list[Step]:
        steps = []
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValidationError):  # a kill can tear a line
                    steps.append(Step.model_validate_json(line))
        return steps

    def append(self, before: Rows, after: Rows, by_page: bool) -> None:
        step = Step(by_page=by_page, rows=differences(before, after))
        if step.rows:
            with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + step.model_dump_json())
                shutil.copymode(self._table, self.path)


def differences(before: Rows, after: Rows) -> dict[str, tuple[LabelRow, LabelRow]]:
    pairs = {path: (before.get(path, _NO_ROW), after.get(path, _NO_ROW)) for path in {**before, **after}}
    return {path: (old, new) for path, (old, new) in pairs.items() if old != new}


def latest_rows(steps: Sequence[Step]) -> dict[str, LabelRow]:
    return {path: after for step in steps for path, (_, after) in step.rows.items()}


def overwritten(steps: Sequence[Step], saved: Rows) -> dict[str, LabelRow]:
    """The rows that the page wrote after the editor had opened the table, and that the editor left as it found them."""
    earlier: dict[str, list[LabelRow]] = {}
    written: dict[str, LabelRow] = {}
    for step in steps[_steps_seen(steps, saved) :]:
        for path, (before, after) in step.rows.items():
            earlier.setdefault(path, []).append(before)
            written.pop(path, None)
            if step.by_page:
                written[path] = after
    found = {path: saved.get(path, _NO_ROW) for path in written}
    return {path: row for path, row in written.items() if found[path] != row and found[path] in earlier[path]}


def _steps_seen(steps: Sequence[Step], saved: Rows) -> int:
    """How many came before the version that differs from `saved` in the fewest cells. In doubt, the fewest."""

    def gain(path: str, before: LabelRow, after: LabelRow) -> int:
        cells = zip(saved.get(path, _NO_ROW), before, after, strict=True)
        closer = sum((own == new) - (own == old) for own, old, new in cells)
        return closer if path in saved else min(closer, 0)  # both sides may have deleted a row

    gains = (sum(gain(path, *change) for path, change in step.rows.items()) for step in steps)
    closeness = list(itertools.accumulate(gains, initial=0))
    return max(range(_steps_surely_seen(steps, saved), len(closeness)), key=closeness.__getitem__)


def _steps_surely_seen(steps: Sequence[Step], saved: Rows) -> int:
    """An editor has seen a row that it holds with the page's `chosen_by`, or as an earlier save from outside had it."""
    since: dict[tuple[str, LabelRow], int] = {}  # the step that each form of a row is proof of
    for number, step in enumerate(steps, start=1):
        for path, (before, after) in step.rows.items():
            earlier = since.setdefault((path, before), 0)
            could_be_typed = step.by_page and before.chosen_by == after.chosen_by
            since.setdefault((path, after), earlier if could_be_typed else number)
    return max((since.get(each, 0) for each in saved.items()), default=0)
