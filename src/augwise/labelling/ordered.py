"""Opening the page's table for numbers or grades."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from augwise.labels.numbers import Asked, read_cells
from augwise.labels.spelling import tidy
from augwise.labels.table import LabelTable


def opened_for(
    asked: Asked | None, open_table: Callable[[Asked | None], LabelTable], classes: Sequence[str]
) -> tuple[LabelTable, Asked | None, Sequence[str]]:
    """The table, the task if it is a number or a grade, and the classes that get the first keys.

    Grades are edited as classes are, so that they can be added and renamed. Their keys keep their order.
    """
    if asked is None or not asked.is_ordered:
        return open_table(asked if asked and asked.read_as else None), None, classes
    if asked.kind == "number":
        return open_table(asked), asked, ()
    order = asked.order or tuple(map(tidy, classes))
    known = order or tuple(asked.saved.grades or () if asked.saved else ())
    table = open_table(Asked("classes", known, names_grades=True))
    if order or not table.notes.get("task"):  # else the keys have it from last time
        cells = {path: row.labels[0] for path, row in table.entries.items() if row.labels}
        order = tuple(read_cells(table.column, cells, replace(asked, order=order))[0].grades or ())
    return table, asked, order
