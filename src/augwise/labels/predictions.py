"""The file that `predict` wrote, given back as labels: its given labels, and the corrections typed into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from augwise.data.catalog import Vocabulary
from augwise.errors import InputError
from augwise.labels.chosen_by import CHOSEN_BY, USER
from augwise.labels.findings import findings_among, findings_in
from augwise.labels.sheet import Sheet, cell_at
from augwise.labels.spelling import cell_reader, loosely
from augwise.labels.text import Row
from augwise.progress import Notice

GIVEN = "given_label"
PREDICTED = "predicted"  # repeats what `predict` wrote into `label`
# Any other column is the group, or the user's.
_OWN_COLUMNS = {
    *("label", "confidence", "value", "low", "high", GIVEN, "likely_wrong", "label_next", "unfamiliar"),
    *(CHOSEN_BY, PREDICTED, "skipped", "unsure", "x", "y", "time"),
}
# The probabilities have six decimals, so a smaller lead is a tie.
_ROUNDING = 2e-6
# The probabilities of a single label add up to 1 more closely than this.
_SUM_TOLERANCE = 0.01
_ROWS_FOR_TASK = 200


def holds_predictions(sheet: Sheet) -> bool:
    return {"label", GIVEN} <= sheet.places.keys() and not sheet.places.keys().isdisjoint({"confidence", "value"})


def vocabulary_of(sheet: Sheet) -> Vocabulary:
    """There is a column of probabilities for each class, named exactly after it."""
    places = _class_places(sheet)
    multilabel = not _add_up(sheet) and not _lacks_a_class(sheet)
    return Vocabulary(frozenset(places), multilabel)


def corrected_lines(sheet: Sheet) -> set[int]:
    """Those whose `label` is no longer what `predict` wrote."""
    rows = _matched_rows(sheet)
    if PREDICTED in sheet.places:
        return {line for line, cells in rows if sheet.cell(cells, "label") not in ("", sheet.cell(cells, PREDICTED))}
    # The first releases did not repeat the prediction, but it follows from the probabilities.
    if not _add_up(sheet) and _lacks_a_class(sheet):
        raise InputError(
            f"{sheet.source} holds predictions, and without all its columns of probabilities your corrections cannot "
            f"be told from them. Copy the corrections to {GIVEN}, and delete the other columns that start with p_."
        )
    places = _class_places(sheet)
    vocabulary = vocabulary_of(sheet)
    value = cell_reader(vocabulary)
    corrected = set()
    for line, cells in rows:
        label = value(sheet.cell(cells, "label"))
        probabilities = _probabilities(cells, places)
        if label and probabilities and not _follows(label, probabilities, vocabulary):
            corrected.add(line)
    return corrected


def notice(sheet: Sheet, corrected: set[int]) -> Notice:
    if corrected:
        ending = f", and the {len(corrected):,} cells of its label that you have corrected."
    elif PREDICTED in sheet.places or _class_places(sheet):
        ending = ". No cell of its label has been corrected."
    else:
        ending = ". Write your corrections there."
    return Notice("predictions-as-labels", f"{sheet.source} holds predictions, so only its {GIVEN} is read{ending}")


def as_labels(sheet: Sheet, corrected: set[int]) -> Sheet:
    """The same rows with the columns of a table of labels."""
    groups = [name for name in sheet.places if name not in _OWN_COLUMNS and not name.startswith("p_")]
    if PREDICTED not in sheet.places:  # the first releases wrote no group, and read no further column
        groups = []
    rows = []
    for line, cells in sheet.rows:
        label = sheet.cell(cells, GIVEN)
        chosen_by = sheet.cell(cells, CHOSEN_BY)
        if line in corrected:
            chosen_by = chosen_by or ("" if label else USER)
            label = sheet.cell(cells, "label")
        rows.append(
            (line, [cell_at(cells, sheet.paths), label, chosen_by, *(sheet.cell(cells, name) for name in groups)])
        )
    return replace(sheet, rows=rows, paths=0, titles=dict(enumerate(["label", CHOSEN_BY, *groups], start=1)))


def _matched_rows(sheet: Sheet) -> list[Row]:
    return [row for row, image in zip(sheet.rows, sheet.images, strict=True) if image is not None]


def _class_places(sheet: Sheet) -> dict[str, int]:
    return {title[2:]: place for place, title in sheet.titles.items() if title.startswith(("p_", "P_"))}


def _add_up(sheet: Sheet) -> bool:
    """As the probabilities of a single label do."""
    places = _class_places(sheet)
    rows = (_probabilities(cells, places) for _, cells in _matched_rows(sheet)[:_ROWS_FOR_TASK])
    return all(abs(sum(row.values()) - 1) < _SUM_TOLERANCE for row in rows if row)


def _lacks_a_class(sheet: Sheet) -> bool:
    """No label lists findings, and one is a class without a column. So that column was deleted."""
    places = _class_places(sheet)
    value = cell_reader(Vocabulary(frozenset(places)))
    column = PREDICTED if PREDICTED in sheet.places else "label"
    cells = {sheet.cell(cells, column) for _, cells in _matched_rows(sheet)}
    others = set(filter(None, map(value, cells))) - places.keys()
    return bool(others) and all(findings_in(label) == (label,) for label in others)


def _probabilities(cells: list[str], places: Mapping[str, int]) -> dict[str, float]:
    try:
        return {name: float(cell_at(cells, place).replace(",", ".")) for name, place in places.items()}
    except ValueError:  # the image could not be read
        return {}


def _follows(label: str, probabilities: Mapping[str, float], vocabulary: Vocabulary) -> bool:
    if vocabulary.multilabel:
        findings = findings_among(label, "|", vocabulary)
        wrong = (name for name, p in probabilities.items() if (name in findings) != (p > 0.5))
        return probabilities.keys() >= set(findings) and all(abs(probabilities[n] - 0.5) < _ROUNDING for n in wrong)
    highest = max(probabilities.values())
    if label in probabilities:
        return probabilities[label] > highest - _ROUNDING
    # A spreadsheet saves 007 as 7, and true as TRUE.
    return any(p == highest and loosely(name) == loosely(label) for name, p in probabilities.items())
