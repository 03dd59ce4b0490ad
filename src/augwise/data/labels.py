"""Label a catalogue from a CSV file: a column of paths, label columns, and perhaps a split."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from augwise.data.catalog import SPLIT_NAMES, Catalog
from augwise.data.matching import Matcher, looks_like_a_file
from augwise.data.sheets import Row, plain_text, readings
from augwise.errors import InputError, listing

_PATH_HEADER = re.compile(r"(image|img|file|relative)?[ _-]?(path|name|file|filename|id)?")
_LABEL_HEADERS = ("label", "class", "labels", "category", "target")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>"}
_SPLITS = SPLIT_NAMES | {"training": "train", "testing": "test", "dev": "val"}
_ROWS_TO_RECOGNISE = 2000


def with_labels_from(catalog: Catalog, path: Path, strict: bool) -> Catalog:
    """The file's columns replace the catalogue's. An image that it does not name has no label."""
    rows, place = _recognised(path, catalog)
    matcher = Matcher(catalog.ids, (_cell(cells, place) for _, cells in rows))
    names, rows = _header(rows, place, matcher, path)
    table: dict[str, list[str | None]] = {name: [None] * len(catalog.ids) for name in names.values()}
    absent = []
    for line, cells in rows:
        found = matcher.find(named := _cell(cells, place))
        if len(found) > 1:
            raise InputError(
                f"In {path}, line {line}, '{named}' could be any of {listing((catalog.ids[i] for i in found), 3)}. "
                f"Give its path below {catalog.name}."
            )
        if not found:
            absent += [named] * bool(named)
            continue
        for column, name in names.items():
            if (value := _value(_cell(cells, column))) is not None:
                if (earlier := table[name][found[0]]) not in (None, value):
                    raise InputError(
                        f"In {path}, line {line} gives {named} the {name} '{value}', but an earlier line gives it "
                        f"'{earlier}'. Keep one of them."
                    )
                table[name][found[0]] = value
    notices = list(catalog.notices)
    if absent:
        notices.append(f"{len(absent):,} of the rows in {path} name no image in {catalog.name}: {listing(absent, 3)}.")
        if strict:
            raise InputError(f"{notices[-1]} Mend or remove them, or leave out --strict to skip them.")
    splits = _splits(table.pop("split"), catalog.splits, path) if "split" in table else catalog.splits
    columns = {name: table[name] for name in sorted(table, key=lambda name: name not in _LABEL_HEADERS)}
    notices += [notice for name, values in columns.items() for notice in _near_twins(name, values, path)]
    return replace(catalog, columns=columns, splits=_labelled_are_trained_on(splits, columns), notices=notices)


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _recognised(path: Path, catalog: Catalog) -> tuple[list[Row], int]:
    """The delimiter and the column are those under which most images are named."""
    best: tuple[tuple[int, bool, int], list[Row], int] = ((0, False, 0), [], 0)
    for rows in readings(path):
        sample = [cells for _, cells in rows[:: 1 + len(rows) // _ROWS_TO_RECOGNISE]]
        matcher = Matcher(catalog.ids, (cell for cells in sample for cell in cells))
        for place in range(max(map(len, sample), default=0)):
            named = {cell for cells in sample if matcher.find(cell := _cell(cells, place))}
            titled = any(_is_path_header(_cell(cells, place)) for _, cells in rows[:10])
            # Row numbers and class numbers match files that are named by number, so a full name or a title wins.
            merit = (sum(map(looks_like_a_file, named)), titled, len(named))
            if named and max(map(len, sample)) > 1 and merit > best[0]:
                best = (merit, rows, place)
    if not best[1]:
        raise InputError(
            f"{path} labels no image in {catalog.name}. Give it a column of paths such as '{catalog.ids[0]}', "
            "and a column of labels."
        )
    return best[1], best[2]


def _is_path_header(cell: str) -> bool:
    return bool(cell and _PATH_HEADER.fullmatch(cell.casefold()))


def _header(rows: list[Row], place: int, matcher: Matcher, path: Path) -> tuple[dict[int, str], list[Row]]:
    """The other columns' names, in small letters, and the rows below them."""
    first = next(number for number, (_, cells) in enumerate(rows) if matcher.find(_cell(cells, place)))
    above = [
        n for n in range(first) if sum(map(bool, rows[n][1])) > 1 and not looks_like_a_file(_cell(rows[n][1], place))
    ]
    titled = [n for n in above if _is_path_header(_cell(rows[n][1], place))]
    if not above:
        used = sorted({column for _, cells in rows[first:] for column, cell in enumerate(cells) if cell} - {place})
        return {column: f"column {column + 1}" if n else "label" for n, column in enumerate(used)}, rows
    number = (titled or above)[-1]
    header = rows[number][1]
    names = {column: column_name(cell) for column, cell in enumerate(header) if cell and column != place}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise InputError(f"{path} has {count} columns named '{name}'. Rename all but one.")
    return names, [row for row in rows[number + 1 :] if row[1] != header]


def column_name(text: str) -> str:
    return " ".join(text.casefold().split())


def _value(cell: str) -> str | None:
    if cell.casefold() in _MISSING:
        return None
    # A column of class numbers with gaps comes back from pandas as 1.0, or from a German spreadsheet as 1,0.
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", " ".join(plain_text(cell).split()))


def _splits(given: list[str | None], own: list[str], path: Path) -> list[str]:
    if strange := sorted(value for value in set(given) if value and value.casefold() not in _SPLITS):
        raise InputError(f"The split column of {path} holds {listing(strange)}. Use train, val, test or unlabeled.")
    return [_SPLITS[value.casefold()] if value else split for value, split in zip(given, own, strict=True)]


def _labelled_are_trained_on(splits: list[str], columns: dict[str, list[str | None]]) -> list[str]:
    """An image in unlabeled/ that has since been given a label counts."""
    values = list(columns.values())
    return ["train" if s == "unlabeled" and any(v[i] for v in values) else s for i, s in enumerate(splits)]


def _near_twins(column: str, values: list[str | None], path: Path) -> list[str]:
    names = sorted(set(filter(None, values)))
    counts = Counter(name.casefold() for name in names)
    twins = [name for name in names if counts[name.casefold()] > 1]
    return [f"In '{column}' of {path}, these differ only in case and count as different: {listing(twins)}."] * bool(
        twins
    )
