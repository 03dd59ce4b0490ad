"""Several findings per image: cells that list them, and 0/1 columns or matrices that mark them."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from augwise.data.catalog import Catalog
from augwise.errors import InputError, listing

NO_FINDING = "(no finding)"
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>"}
_NOTHING = re.compile(r"\(?no[ _-]?findings?\)?", re.IGNORECASE)
_LIST_HEADER = re.compile(r"(labels|tags|findings|classes|categories|attributes|keywords|targets)$")
_VECTOR = re.compile(r"\[?[01](\.0*)?([,; ]+[01](\.0*)?)+\]?")
_DECIMAL_COMMA = re.compile(r"-?\d+(,(5|25|75))?")
_SEPARATORS = {"|": "'|'", ";": "semicolons", ",": "commas", " ": "spaces"}


def findings_cell(findings: Iterable[str]) -> str:
    """The cell of a table of labels that reads back as these findings. No findings is a label too."""
    names = sorted(set(findings))
    if any(re.search(r"^[\[{]|\|", name) or _NOTHING.fullmatch(name) or name.casefold() in MISSING for name in names):
        return json.dumps(names, ensure_ascii=False)
    return "|".join(names) or NO_FINDING


def findings_in(cell: str, separator: str = "|") -> tuple[str, ...]:
    """The inverse of `findings_cell`."""
    names = _written_list(cell)
    if names is None:
        names = [name for part in cell.split(separator) if (name := part.strip()) and not _NOTHING.fullmatch(name)]
    return () if _NOTHING.fullmatch(cell) else tuple(sorted(set(names)))


def _written_list(cell: str) -> list[str] | None:
    """As JSON, pandas or Label Studio write a list into one cell."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas between the items.
            value = ast.literal_eval(cell if "," in cell else re.sub(r"(?<=['\d]) +(?=['\d])", ",", cell))
            value = value.get("choices") if isinstance(value, dict) else value
            if isinstance(value, list | set) and all(isinstance(item, str | int) for item in value):
                return [str(item) for item in value]
    return None


def cells_of_matrix(marks: np.ndarray, names: Sequence[str], task: str | None, what: str) -> list[str | None]:
    """From [image, class], with 1 for present and NaN for not given. One mark in every row is a single label."""
    known, present = ~np.isnan(marks).all(axis=1), marks == 1
    counts = present.sum(axis=1)
    if counts.max(initial=0) <= 1 and task != "multilabel":
        if task is None and counts.any() and (unmarked := int((known & (counts == 0)).sum())):
            raise InputError(
                f"In {what}, no row marks two classes and {unmarked:,} mark none. If those images have no finding, "
                "give --read task=multilabel. If they have no label yet, give --read task=multiclass."
            )
        return [names[int(row.argmax())] if row.any() else None for row in present]
    present[:, [bool(_NOTHING.fullmatch(name)) for name in names]] = False
    rows = (findings_cell(names[place] for place in np.flatnonzero(row).tolist()) for row in present)
    return [cell if given else None for cell, given in zip(rows, known, strict=True)]


def with_findings(catalog: Catalog, task: str | None) -> Catalog:
    """If the target's cells list findings, the catalogue gains them. The target keeps one class per combination."""
    if (name := catalog.target_name) is None:
        return catalog
    catalog = _with_vectors_read(catalog, name, task)
    column = catalog.columns[name]
    if task == "multiclass" or not (cells := set(filter(None, column))):
        return catalog
    if task == "multilabel":
        separator: str | None = next((mark for mark in "|;," if any(mark in cell for cell in cells)), None)
        separator = separator or (" " if _spaces_separate(cells) or _shared_parts(cells, " ") >= 0.5 else "|")
    elif any("|" in cell or cell == NO_FINDING or _written_list(cell) is not None for cell in cells):
        separator = "|"
    else:
        separator = _separator(cells, name) if catalog.tabular else None
    if separator is None:
        return _with_hint(catalog, cells, name)
    sets = {cell: findings_in(cell, separator) for cell in cells}
    if task is None and all(_written_list(cell) and len(found) == 1 for cell, found in sets.items()):
        return replace(catalog, columns=catalog.columns | {name: [cell and sets[cell][0] for cell in column]})
    notices = list(catalog.notices)
    if task is None and (separator != "|" or len({len(found) for found in sets.values()}) == 1):
        notices.append(
            f"'{name}' is read as several findings per image, separated by {_SEPARATORS[separator]}. "
            "If each cell is one class, give --read task=multiclass."
        )
    return replace(catalog, findings=[sets[cell] if cell else None for cell in column], notices=notices)


def _with_vectors_read(catalog: Catalog, name: str, task: str | None) -> Catalog:
    """Cells such as `[0, 1, 1]` are the rows of a matrix, not lists of classes."""
    column = catalog.columns[name]
    cells = set(filter(None, column))
    if not all(map(_VECTOR.fullmatch, cells)):
        return catalog
    rows = {cell: [float(mark) for mark in re.findall(r"[\d.]+", cell)] for cell in cells}
    if len(widths := set(map(len, rows.values()))) != 1:
        return catalog
    classes = list(map(str, range(widths.pop())))
    marks = np.array([rows[cell] if cell else [np.nan] * len(classes) for cell in column])
    return replace(catalog, columns=catalog.columns | {name: cells_of_matrix(marks, classes, task, f"'{name}'")})


def _separator(cells: Collection[str], column: str) -> str | None:
    """A class's name may hold a comma or a space too. Findings differ in number, and recur in other company."""
    plural = bool(_LIST_HEADER.search(column))
    for mark in () if all(map(_DECIMAL_COMMA.fullmatch, cells)) else ";, ":
        parts = [findings_in(cell, mark) for cell in cells if not _NOTHING.fullmatch(cell)]
        if len({len(each) for each in parts}) < 2:
            continue
        recurring, alone = _shared_parts(cells, mark), {each[0] for each in parts if len(each) == 1}
        extended = np.mean([not alone.isdisjoint(each) for each in parts if len(each) > 1] or [False])
        if mark == " ":
            if _spaces_separate(cells) or (plural and recurring >= 0.75):
                return mark
        elif recurring >= 0.5 or (extended >= 0.5 and (plural or mark == ";")):
            return mark
        elif extended >= 0.5:
            raise InputError(
                f"Cells of '{column}' such as '{min(cell for cell in cells if mark in cell)}' may be one class or "
                "several findings. Give --read task=multiclass or --read task=multilabel."
            )
    return None


def _shared_parts(cells: Collection[str], mark: str) -> float:
    """The share of the cells with several parts in which two of the parts occur in other cells too."""
    parts = [findings_in(cell, mark) for cell in cells]
    counts = Counter(part for each in parts for part in each)
    return float(np.mean([sum(counts[part] > 1 for part in each) > 1 for each in parts if len(each) > 1] or [False]))


def _spaces_separate(cells: Collection[str]) -> bool:
    """The words are numbers, or each is a whole label elsewhere, or a few words make many combinations."""
    words = {word for cell in cells for word in findings_in(cell, " ")}
    return all(map(str.isdigit, words)) or words <= set(cells) or len(cells) >= 2 * len(words)


def _with_hint(catalog: Catalog, cells: Collection[str], column: str) -> Catalog:
    for mark in ";, " if catalog.tabular else ():
        if _shared_parts(cells, mark) >= 0.75 or (mark == ";" and any(mark in cell for cell in cells)):
            examples = listing((f"'{cell}'" for cell in sorted(cells) if mark in cell), 2)
            hint = (
                f"Each cell of '{column}' is one class: {examples}. If they list findings, give --read task=multilabel."
            )
            return replace(catalog, notices=[*catalog.notices, hint])
    return catalog
