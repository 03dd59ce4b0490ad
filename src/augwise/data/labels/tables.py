"""Label a catalogue from a CSV file: a column of paths, label columns, and perhaps a split."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from augwise.data.catalog import SPLIT_NAMES, Catalog
from augwise.data.labels.columns import LABEL_HEADERS, column_name
from augwise.data.labels.findings import MISSING
from augwise.data.labels.header import cell_at, read_layout
from augwise.data.labels.paths import looks_like_a_file
from augwise.errors import InputError, listing
from augwise.storage.tables import plain_text

_SPLITS = SPLIT_NAMES | {"training": "train", "testing": "test", "dev": "val"}


def with_labels_from(catalog: Catalog, path: Path, strict: bool) -> tuple[Catalog, dict[str, str]]:
    """The file's columns replace the catalogue's. An image that it does not name has no label."""
    sheet, notices = read_layout(path, catalog), list(catalog.notices)
    names, matcher = {column: column_name(title) for column, title in sheet.names.items()}, sheet.matcher
    if "chosen_by" in names.values():
        names = {column: name for column, name in names.items() if name not in ("chosen_by", "round")}
    if {"label", "confidence", "given_label"} <= set(names.values()):
        names = {column: "label" for column, name in names.items() if name == "given_label"}
        notices.append(f"{path} holds predictions, so only its given_label is read. Write your corrections there.")
    table: dict[str, list[str | None]] = {name: [None] * len(catalog.ids) for name in names.values()}
    absent, converted = [], []
    for line, cells in sheet.rows:
        found = matcher.find(named := cell_at(cells, sheet.paths))
        if len(found) > 1:
            raise InputError(
                f"In {path}, line {line}, '{named}' could be any of {listing((catalog.ids[i] for i in found), 3)}. "
                f"Give its path below {catalog.name}."
            )
        if not found or (sheet.folder and matcher.folder_above(named) not in (None, sheet.folder)):
            absent += [named] * bool(named)
            continue
        if looks_like_a_file(named) and not catalog.ids[found[0]].lower().endswith(Path(named).suffix.lower()):
            converted.append(f"{named} as {catalog.ids[found[0]]}")
        for column, name in names.items():
            if (value := _value(cell_at(cells, column))) is not None:
                if (earlier := table[name][found[0]]) not in (None, value):
                    raise InputError(
                        f"In {path}, line {line} gives {named} the {name} '{value}', but an earlier line gives it "
                        f"'{earlier}'. Keep one of them."
                    )
                table[name][found[0]] = value
    if converted:
        notices.append(f"{len(converted):,} of the rows in {path} have another suffix: {listing(converted, 3)}.")
    if absent:
        notices.append(f"{len(absent):,} of the rows in {path} name no image in {catalog.name}: {listing(absent, 3)}.")
        if strict:
            raise InputError(f"{notices[-1]} Mend or remove them, or leave out --strict to skip them.")
    splits = _splits(table.pop("split"), catalog.splits, path) if "split" in table else catalog.splits
    columns = {name: table[name] for name in sorted(table, key=lambda name: name not in LABEL_HEADERS)}
    notices += [notice for name, values in columns.items() for notice in _near_twins(name, values, path)]
    return replace(catalog, columns=columns, splits=splits, notices=notices, tabular=True), {
        column_name(title): title for title in sheet.names.values()
    }


def _value(cell: str) -> str | None:
    if cell.casefold() in MISSING:
        return None
    # A column of class numbers with gaps comes back from pandas as 1.0, or from a German spreadsheet as 1,0.
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", " ".join(plain_text(cell).split()))


def _splits(given: list[str | None], own: list[str], path: Path) -> list[str]:
    if strange := sorted(value for value in set(given) if value and value.casefold() not in _SPLITS):
        raise InputError(f"The split column of {path} holds {listing(strange)}. Use train, val, test or unlabeled.")
    return [_SPLITS[value.casefold()] if value else split for value, split in zip(given, own, strict=True)]


def _near_twins(column: str, values: list[str | None], path: Path) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in sorted(set(filter(None, values))):
        spellings[name.casefold().lstrip("0")].append(name)
    if twins := [name for names in spellings.values() if len(names) > 1 for name in names]:
        yield f"In '{column}' of {path}, these differ only in case or zeros, and count as different: {listing(twins)}."
