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

from augwise.data.catalog import Catalog, Vocabulary
from augwise.errors import InputError, listing
from augwise.labels.spelling import MISSING, tidy
from augwise.progress import Notice
from augwise.storage.tables import text_cell

Names = tuple[str, ...]  # one class, or any number of findings

NO_FINDING = "(no finding)"
_NOTHING = re.compile(r"\(?no[ _-]?findings?\)?", re.IGNORECASE)
_LIST_HEADER = re.compile(r"(labels|tags|findings|classes|categories|attributes|keywords|targets)$")
_VECTOR = re.compile(r"\[?[01](\.0*)?([,; ]+[01](\.0*)?)+\]?")
_DECIMAL_COMMA = re.compile(r"-?\d+(,(5|25|75))?")
_SEPARATORS = {"|": "'|'", ";": "semicolons", ",": "commas", " ": "spaces"}


def label_cell(names: Names | None, multilabel: bool) -> str:
    """An image's label as every table of augwise's has it."""
    if names is None:
        return ""
    return text_cell(findings_cell(names) if multilabel else names[0])


def findings_cell(findings: Iterable[str]) -> str:
    """The cell of a table of labels that reads back as these findings. No findings is a label too."""
    names = sorted(set(findings))
    if any(map(_needs_quotes, names)):
        return json.dumps(names, ensure_ascii=False)
    return "|".join(names) or NO_FINDING


def _needs_quotes(name: str) -> bool:
    like_a_list = name.startswith(("[", "{")) or "|" in name
    return like_a_list or bool(_NOTHING.fullmatch(name)) or name.casefold() in MISSING


def findings_in(cell: str, separator: str = "|") -> Names:
    """The inverse of `findings_cell`."""
    names = _written_list(cell)
    if names is None:
        parts = (part.strip() for part in cell.split(separator))
        names = [part for part in parts if part and not _NOTHING.fullmatch(part)]
    return () if _NOTHING.fullmatch(cell) else tuple(sorted(set(names)))


def findings_among(cell: str, separator: str, vocabulary: Vocabulary) -> Names:
    """The same, where the names that a program wrote stay whole and keep their spelling."""
    if cell in vocabulary.classes and not (vocabulary.multilabel and _needs_quotes(cell)):
        return (cell,)
    names = findings_in(cell, separator)
    if not vocabulary.classes or vocabulary.classes.issuperset(names):
        return names
    exact = {tidy(name): name for name in vocabulary.classes}
    parts = (part for name in names for part in _typed_by_hand(name, exact))
    return tuple(sorted({exact.get(part, part) for part in parts}))


def _typed_by_hand(name: str, known: Collection[str]) -> Names:
    """Someone may add a row such as `crack; dent` to a table of augwise's."""
    if name not in known:
        for mark, enough in ((";", any), (",", any), (" ", all)):
            parts = findings_in(name, mark)
            if len(parts) > 1 and enough(part in known for part in parts):
                return parts
    return (name,)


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
    known = ~np.isnan(marks).all(axis=1)
    present = marks == 1
    counts = present.sum(axis=1)
    if counts.max(initial=0) <= 1 and task != "multilabel":
        unmarked = int((known & (counts == 0)).sum())
        if task is None and counts.any() and unmarked:
            raise InputError(
                f"In {what}, no row marks two classes and {unmarked:,} mark none. If those images have no finding, "
                "give --read task=multilabel. If they have no label yet, give --read task=multiclass."
            )
        return [names[int(row.argmax())] if row.any() else None for row in present]
    present[:, [bool(_NOTHING.fullmatch(name)) for name in names]] = False
    rows = (findings_cell(names[place] for place in np.flatnonzero(row).tolist()) for row in present)
    return [cell if given else None for cell, given in zip(rows, known, strict=True)]


def with_findings(catalog: Catalog) -> Catalog:
    """If the target's cells list findings, the catalogue gains them. The target keeps one class per combination."""
    name = catalog.target_name
    if name is None:
        return catalog
    vocabulary = catalog.vocabularies.get(name, Vocabulary())
    task = catalog.choices.task or ("multilabel" if vocabulary.multilabel else None)
    if task is None and catalog.metadata.classes.issuperset(filter(None, catalog.columns[name])):
        return catalog
    if not vocabulary.classes:
        catalog = _with_vectors_read(catalog, name, task)
    column = catalog.columns[name]
    cells = set(filter(None, column))
    if task == "multiclass" or not cells:
        return catalog

    marks = _possible_separators(catalog, name, cells)
    separator: str | None
    if task == "multilabel" and not vocabulary.multilabel:
        separator = _stated_separator(cells, marks)
    elif vocabulary.multilabel or any(map(_is_a_list, cells - vocabulary.classes)):
        separator = "|"
    else:
        separator = _guessed_separator(cells, marks, name, may_refuse=name not in catalog.vocabularies)
    if separator is None:
        return _with_hint(catalog, cells, marks, name)

    sets = {cell: findings_among(cell, separator, vocabulary) for cell in cells}
    sizes = set(map(len, sets.values()))
    if task is None and sizes == {1}:  # lists of one class each
        return replace(catalog, columns=catalog.columns | {name: [cell and sets[cell][0] for cell in column]})
    if task is None and (separator != "|" or len(sizes) == 1):
        text = f"'{name}' is read as several findings per image, separated by {_SEPARATORS[separator]}."
        remedy = "If each cell is one class, give --read task=multiclass."
        catalog = catalog.with_notices(Notice("read-as-findings", f"{text} {remedy}"))
    return replace(catalog, findings=[sets[cell] if cell else None for cell in column], separator=separator)


def _is_a_list(cell: str) -> bool:
    return "|" in cell or cell == NO_FINDING or _written_list(cell) is not None


def _possible_separators(catalog: Catalog, column: str, cells: set[str]) -> str:
    """Those in the cells that a person may have typed. augwise itself separates findings with bars alone."""
    if not catalog.tabular and catalog.choices.task is None:
        return ""
    vocabulary = catalog.vocabularies.get(column)
    if vocabulary is None:
        return "".join(mark for mark in "|;, " if any(mark in cell for cell in cells))
    typed = cells - vocabulary.classes
    marks = "".join(mark for mark in "|;," if any(mark in cell for cell in typed))
    numbers = bool(typed) and all(cell.replace(" ", "").isdigit() for cell in typed)
    return marks + " " if numbers else marks


def _stated_separator(cells: Collection[str], marks: str) -> str:
    """The user has said that the cells list findings."""
    if marks.strip():
        return marks[0]
    return " " if marks and (_spaces_separate(cells) or _shared_parts(cells, " ") >= 0.5) else "|"


def _with_vectors_read(catalog: Catalog, name: str, task: str | None) -> Catalog:
    """Cells such as `[0, 1, 1]` are the rows of a matrix, not lists of classes."""
    column = catalog.columns[name]
    cells = set(filter(None, column))
    if not all(map(_VECTOR.fullmatch, cells)):
        return catalog
    rows = {cell: [float(mark) for mark in re.findall(r"[\d.]+", cell)] for cell in cells}
    widths = set(map(len, rows.values()))
    if len(widths) != 1:
        return catalog
    classes = list(map(str, range(widths.pop())))
    marks = np.array([rows[cell] if cell else [np.nan] * len(classes) for cell in column])
    return replace(catalog, columns=catalog.columns | {name: cells_of_matrix(marks, classes, task, f"'{name}'")})


def _guessed_separator(cells: Collection[str], marks: str, column: str, may_refuse: bool) -> str | None:
    """A class's name may hold a comma or a space too. Findings differ in number, and recur in other company."""
    if all(map(_DECIMAL_COMMA.fullmatch, cells)):
        return None
    plural = bool(_LIST_HEADER.search(column))
    for mark in marks:
        lists = [findings_in(cell, mark) for cell in cells if not _NOTHING.fullmatch(cell)]
        if len(set(map(len, lists))) < 2:
            continue
        recurring = _shared_parts(cells, mark)
        if mark == " ":
            return mark if _spaces_separate(cells) or (plural and recurring >= 0.75) else None
        alone = {names[0] for names in lists if len(names) == 1}
        extended = _share(not alone.isdisjoint(names) for names in lists if len(names) > 1)
        if recurring >= 0.5 or (extended >= 0.5 and (plural or mark == ";")):
            return mark
        if extended >= 0.5 and may_refuse:
            raise InputError(
                f"Cells of '{column}' such as '{min(cell for cell in cells if mark in cell)}' may be one class or "
                "several findings. Give --read task=multiclass or --read task=multilabel."
            )
    return None


def _share(answers: Iterable[bool]) -> float:
    return float(np.mean(list(answers) or [False]))


def _shared_parts(cells: Collection[str], mark: str) -> float:
    """The share of the cells with several parts in which two of the parts occur in other cells too."""
    parts = [findings_in(cell, mark) for cell in cells]
    counts = Counter(part for each in parts for part in each)
    return _share(sum(counts[part] > 1 for part in each) > 1 for each in parts if len(each) > 1)


def _spaces_separate(cells: Collection[str]) -> bool:
    """The words are numbers, or each is a whole label elsewhere, or a few words make many combinations."""
    words = {word for cell in cells for word in findings_in(cell, " ")}
    return all(map(str.isdigit, words)) or words <= set(cells) or len(cells) >= 2 * len(words)


def _with_hint(catalog: Catalog, cells: Collection[str], marks: str, column: str) -> Catalog:
    for mark in marks:
        if mark == ";" or _shared_parts(cells, mark) >= 0.75:
            examples = listing((f"'{cell}'" for cell in sorted(cells) if mark in cell), 2)
            text = f"Each cell of '{column}' is one class: {examples}."
            remedy = "If they list findings, give --read task=multilabel."
            return catalog.with_notices(Notice("read-as-classes", f"{text} {remedy}"))
    return catalog
