"""Label a catalogue from tables: a column of paths, label columns, and perhaps a split."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from augwise.data.catalog import Catalog, Columns, File, Table
from augwise.data.labels.columns import LABEL_HEADERS, column_name
from augwise.data.labels.findings import MISSING, findings_cell, findings_in
from augwise.data.labels.header import Sheet, cell_at, read_sheet
from augwise.data.labels.paths import looks_like_a_file
from augwise.data.names import split_in, telling_words
from augwise.errors import InputError, listing
from augwise.storage.tables import plain_text

# Hugging Face and Roboflow put tables of these names beside the images.
_CONVENTIONAL = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")
_CAPTIONS = ("text", "caption", "prompt")


def with_labels_from(catalog: Catalog, paths: Sequence[Path], task: str | None) -> Catalog:
    """The files' columns replace the catalogue's. An image that they do not name has no label."""
    merged, everything = _Merged(catalog, task), range(len(catalog.ids))
    splits = [split_in(path.stem) or split_in(path.absolute().parent.name) for path in paths]
    named = [merged.add(path, everything, "", split) for path, split in zip(paths, splits, strict=True)]
    if set(catalog.splits) == {"train"} and "split" not in merged.columns and all(splits) and len(set(splits)) > 1:
        split_of = {index: split for split, indices in zip(splits, named, strict=True) for index in indices}
        pairs = (f"{path} is {split}" for path, split in zip(paths, splits, strict=True))
        merged.columns["split"] = [split_of.get(index) for index in everything]
        merged.notices.append(f"The tables' names give the splits: {listing(pairs)}.")
    return merged.catalog()


def with_own_tables(catalog: Catalog, task: str | None) -> Catalog:
    """Read the tables in DATA that are plainly its labels: those of a conventional name, or one for each split."""
    classes = catalog.columns.get("label", [])
    by_folders = len(set(filter(None, classes))) > 1
    tables = [table for table in catalog.tables if table.file.name.lower() in _CONVENTIONAL]
    scopes = {table: _scope(table, catalog) for table in tables} or ({} if by_folders else _one_for_each_split(catalog))
    merged, read = _Merged(catalog, task), []
    for table, scope in scopes.items():
        try:
            merged.add(table.file, scope, table.folder, None)
            read.append(table.folder + table.file.name)
        except InputError as error:
            if catalog.strict and tables and not by_folders:
                raise
            merged.notices.append(f"{table.folder + table.file.name} is not read. {error}")
    if not read:
        names = [table.folder + table.file.name for table in catalog.tables if table not in scopes]
        hint = f"If the labels are in {listing(names, 3)}, give the file with --labels."
        return replace(catalog, notices=merged.notices + [hint] * bool(names and not any(classes)))
    columns = merged.columns
    label = next((columns[name] for name in LABEL_HEADERS if any(columns.get(name, ()))), None)
    if by_folders and (label is None or _agree(label, classes)):
        return replace(catalog, lookup=lambda name: columns.get(name) or catalog.lookup(name))
    merged.columns = {name: values for name, values in columns.items() if name not in _CAPTIONS}
    merged.notices.append(f"The labels are read from {listing(read, 3)}. To ignore them, give --labels none.")
    return replace(merged.catalog(), layout=f"{catalog.layout}; labels in {listing(read, 3)}")


def _scope(table: Table, catalog: Catalog, split: str | None = None) -> list[int]:
    pairs = enumerate(zip(catalog.ids, catalog.splits, strict=True))
    return [index for index, (path, own) in pairs if path.startswith(table.folder) and split in (None, own)]


def _one_for_each_split(catalog: Catalog) -> dict[Table, list[int]]:
    """Tables in the splits' folders, or named after them, provided that training has one and no split has two."""
    if len(set(catalog.splits)) < 2 or len(catalog.tables) > 20:
        return {}
    scopes = {table: _scope(table, catalog, split_in(PurePosixPath(table.file.name).stem)) for table in catalog.tables}
    splits = {table: {catalog.splits[index] for index in scope} for table, scope in scopes.items()}
    single = {table: found.pop() for table, found in splits.items() if len(found) == 1}
    counts = Counter(single.values())
    return {table: scopes[table] for table, split in single.items() if counts[split] == 1 == counts["train"]}


def _agree(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """They divide the images alike, whatever they call the classes."""
    pairs = {pair for pair in zip(first, second, strict=True) if pair[0]}
    return len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})


@dataclass
class _Merged:
    """The columns of several tables, joined by their names."""

    source: Catalog
    task: str | None
    columns: Columns = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    notices: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.notices = list(self.source.notices)

    def add(self, file: File, scope: Sequence[int], folder: str, split: str | None) -> list[int]:
        """Return the images that the file names, of those in `scope`. `split` settles a name that several have."""
        ids = [self.source.ids[index].removeprefix(folder) for index in scope]
        sheet = read_sheet(file, ids, self.source.name)
        names = self._label_columns(sheet, file)
        columns = {name: list(self.columns.get(name) or [None] * len(self.source.ids)) for name in names.values()}
        named = []
        for line, cells, index in self._matched(sheet, file, scope, split):
            named.append(index)
            for place, name in names.items():
                if (value := _value(cell_at(cells, place))) is None:
                    continue
                if (earlier := columns[name][index]) not in (None, value):
                    if self.task != "multilabel" or name == "split":
                        raise InputError(
                            f"In {file}, line {line} gives {cell_at(cells, sheet.paths)} the {name} '{value}', but an "
                            f"earlier line gives it '{earlier}'. Keep one of them, or for several findings per image "
                            "give --read task=multilabel."
                        )
                    value = findings_cell(findings_in(earlier or "") + findings_in(value))
                columns[name][index] = value
        self.columns |= columns
        self.titles = {column_name(title): title for title in sheet.titles.values()} | self.titles
        self.files.append(str(file))
        return named

    def _label_columns(self, sheet: Sheet, file: File) -> dict[int, str]:
        """By their place. augwise's own tables have columns that are no labels."""
        names = {place: column_name(title) for place, title in sheet.titles.items()}
        if {"label", "confidence", "given_label"} <= set(names.values()):
            self.notices.append(
                f"{file} holds predictions, so only its given_label is read. Write your corrections there."
            )
            return {place: "label" for place, name in names.items() if name == "given_label"}
        bookkeeping = ("chosen_by", "round") if "chosen_by" in names.values() else ()
        return {place: name for place, name in names.items() if name not in bookkeeping}

    def _matched(
        self, sheet: Sheet, file: File, scope: Sequence[int], split: str | None
    ) -> Iterator[tuple[int, list[str], int]]:
        """Each row that names an image, with that image. The others get a notice."""
        catalog, absent, converted = self.source, [], []
        split_place = next((place for place, title in sheet.titles.items() if column_name(title) == "split"), None)
        for line, cells in sheet.rows:
            named = cell_at(cells, sheet.paths)
            found = [scope[place] for place in sheet.matcher.find(named)]
            if len(found) > 1:
                own = split if split_place is None else split_in(cell_at(cells, split_place))
                found = [index for index in found if catalog.splits[index] == own] or found
            if len(found) > 1:
                raise InputError(
                    f"In {file}, line {line}, '{named}' could be any of {listing((catalog.ids[i] for i in found), 3)}. "
                    f"Give its path below {catalog.name}."
                )
            if not found or (sheet.folder and sheet.matcher.folder_above(named) not in (None, sheet.folder)):
                absent += [named] * bool(named)
                continue
            if looks_like_a_file(named) and not catalog.ids[found[0]].lower().endswith(Path(named).suffix.lower()):
                converted.append(f"{named} as {catalog.ids[found[0]]}")
            yield line, cells, found[0]
        if converted:
            self.notices.append(
                f"{len(converted):,} of the rows in {file} have another suffix: {listing(converted, 3)}."
            )
        if absent:
            notice = f"{len(absent):,} of the rows in {file} name no image in {catalog.name}: {listing(absent, 3)}."
            if catalog.strict:
                raise InputError(f"{notice} Mend or remove them, or leave out --strict to skip them.")
            self.notices.append(notice)

    def catalog(self) -> Catalog:
        table, files, splits = dict(self.columns), listing(self.files, 3), self.source.splits
        if "split" in table:
            splits = _splits(table.pop("split"), splits, files)
        columns = {name: table[name] for name in sorted(table, key=lambda name: name not in LABEL_HEADERS)}
        notices = self.notices + [
            notice for name, values in columns.items() for notice in _near_twins(name, values, files)
        ]
        return replace(self.source, columns=columns, splits=splits, notices=notices, tabular=True, titles=self.titles)


def _value(cell: str) -> str | None:
    if cell.casefold() in MISSING:
        return None
    # A column of class numbers with gaps comes back from pandas as 1.0, or from a German spreadsheet as 1,0.
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", " ".join(plain_text(cell).split()))


def _splits(given: list[str | None], own: list[str], path: str) -> list[str]:
    known = {value: None if telling_words(value) else split_in(value) for value in set(given) if value}
    if strange := sorted(value for value, split in known.items() if split is None):
        raise InputError(f"The split column of {path} holds {listing(strange)}. Use train, val, test or unlabeled.")
    return [known.get(value or "") or split for value, split in zip(given, own, strict=True)]


def _near_twins(column: str, values: list[str | None], path: str) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in sorted(set(filter(None, values))):
        spellings[name.casefold().lstrip("0")].append(name)
    if twins := [name for names in spellings.values() if len(names) > 1 for name in names]:
        yield f"In '{column}' of {path}, these differ only in case or zeros, and count as different: {listing(twins)}."
