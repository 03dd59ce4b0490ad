"""Which of a table's columns a program wrote, and the class names in them. Those are read without guessing."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from augwise.data.catalog import Vocabulary
from augwise.labels import predictions
from augwise.labels.chosen_by import CHOSEN_BY, GRID, USER
from augwise.labels.columns import OWN_HEADERS
from augwise.labels.companion import Companion
from augwise.labels.findings import NO_FINDING, findings_in
from augwise.labels.sheet import Sheet
from augwise.labels.spelling import MISSING, loosely, tidy, without_case
from augwise.storage.tables import plain_text


def vocabularies_of(sheet: Sheet) -> dict[str, Vocabulary]:
    """By column. An empty one says that augwise made the column, and that a person may have filled it."""
    if sheet.reading.kind != "table":
        return {name: _as_written(sheet, name) for name in sheet.places}
    if CHOSEN_BY not in sheet.places and not predictions.holds_predictions(sheet):
        return {}
    recorded = _recorded(sheet)
    if predictions.holds_predictions(sheet):
        own = predictions.vocabulary_of(sheet)
        added = recorded.get(predictions.GIVEN, Vocabulary())
        return {"label": Vocabulary(own.classes | added.classes, own.multilabel or added.multilabel)}
    # Only the labelling page leaves these marks. A table from `suggest` is filled in by hand.
    from_page = any(sheet.cell(cells, CHOSEN_BY) in (GRID, USER) for _, cells in sheet.rows)
    unrecorded = [name for name in OWN_HEADERS if name in sheet.places and name not in recorded]
    return recorded | {name: _as_written(sheet, name) if from_page else Vocabulary() for name in unrecorded}


def _as_written(sheet: Sheet, column: str) -> Vocabulary:
    """Every name in the column, but for those that someone has typed in two spellings."""
    cells = {sheet.cell(cells, column) for _, cells in sheet.rows}
    names = {name for cell in cells if cell.casefold() not in MISSING for name in findings_in(tidy(plain_text(cell)))}
    spellings = Counter(map(without_case, names))
    return Vocabulary(frozenset(name for name in names if spellings[without_case(name)] == 1))


def _recorded(sheet: Sheet) -> dict[str, Vocabulary]:
    """What the companion says, unless it has outlived its table and shares no class with this one."""
    companion = Companion.of(sheet.source) if isinstance(sheet.source, Path) else Companion()
    recorded = {}
    for column, written in companion.columns.items():
        cells = {plain_text(sheet.cell(cells, column)) for _, cells in sheet.rows} - {""}
        in_use = {loosely(name) for cell in cells for name in (cell, *findings_in(cell))}
        nothing_to_compare = cells <= {NO_FINDING} or not written.classes
        if nothing_to_compare or not in_use.isdisjoint(map(loosely, written.classes)):
            recorded[column] = Vocabulary(frozenset(written.classes), written.multilabel)
    return recorded
