"""The one table of labels that can be edited and saved. Only its label column and `chosen_by` ever change."""

from __future__ import annotations

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from augwise.data.catalog import Catalog, Vocabulary
from augwise.data.parts import GROUPINGS
from augwise.errors import AugwiseError, InputError, listing
from augwise.labels import predictions
from augwise.labels.chosen_by import CHOSEN_BY, USER
from augwise.labels.columns import LABEL_LIKE, OWN_HEADERS, column_name
from augwise.labels.companion import Companion, WrittenColumn, companion_path
from augwise.labels.findings import Names, findings_among, findings_in, label_cell
from augwise.labels.sheet import Sheet, cell_at, read_sheet
from augwise.labels.spelling import cell_reader
from augwise.labels.spreadsheet import Record, Spreadsheet
from augwise.labels.text import trimmed
from augwise.progress import Notice
from augwise.storage.files import require_writable
from augwise.storage.tables import path_cell, plain_text, text_cell

LabelsOption = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_COPY_REMEDY = "Give a plain CSV file, such as `augwise suggest` writes from any table."
# A column of such a name holds the labels so far. One such as `scan_category` is about something else.
_HOLDS_LABELS = re.compile(rf"({LABEL_LIKE.pattern}[ _-]?)+(name|id)?")
# The stamp of a table that differs from its file, because saving it failed.
_UNSAVED = (-1,)


class TableUnusableError(AugwiseError):
    """Another program has left the file so that it cannot be read. Its rows are still in memory."""


class TableGoneError(TableUnusableError):
    """The file was moved or deleted while it was open."""


class LabelRow(NamedTuple):
    labels: Names | None = None
    chosen_by: str = ""


Rows = Mapping[str, LabelRow]  # by path


class _Source(NamedTuple):
    """What it takes to read the file again."""

    open_data: Callable[..., Catalog]
    unlabelled: Catalog
    target: str | None
    read_only: bool


def label_files(labels: LabelsOption) -> list[str]:
    """`labels` as a list, whether it is one path, several or none."""
    if isinstance(labels, str | os.PathLike):
        return [os.fspath(labels)]
    return [os.fspath(each) for each in labels or ()]


class LabelTable:
    """Made by `open` or `copy_of`.

    `entries` has, by image, the labels that every other command would read from the file, the latest last. A labelled
    row whose image is missing is there too, under the path that it gives.
    """

    def __init__(self, path: Path, catalog: Catalog, multilabel: bool = False) -> None:
        self.name = str(path)
        self.path = path.resolve()
        self.catalog = catalog
        self.multilabel = multilabel
        self.column = "label"
        self.entries: dict[str, LabelRow] = {}
        self.notes: dict[str, Any] = {}
        self.notices: list[Notice] = []
        self._spreadsheet = Spreadsheet.new(["path"])
        self._rows: dict[str, list[Record]] = {}
        self._added: set[str] = set()  # the images whose rows are removed again if they lose their labels
        self._outdated: dict[str, LabelRow] = {}  # the next save brings their cells to augwise's form
        self._corrected: set[Record] = set()  # the rows of predictions whose `label` the user has changed
        self._names: set[str] = set()  # of every class that the column has held
        self._companion = Companion()
        self._stamp: tuple[int, ...] = ()
        self.on_disk = False
        self._source: _Source | None = None

    @classmethod
    def open(
        cls,
        path: Path,
        open_data: Callable[..., Catalog],
        target: str | None = None,
        multilabel: bool = False,
        read_only: bool = False,
    ) -> LabelTable:
        """The file need not exist. If it is only read, it may be any table of labels, such as a workbook.

        `open_data` gives the catalogue of the images under the keywords `labels`, `target` and `group`.
        """
        if (path.is_dir() or path.suffix.lower() not in _TEXT_SUFFIXES) and not (read_only and path.exists()):
            raise InputError(f"--labels {path} must name a file ending in .csv, which need not exist. {_COPY_REMEDY}")
        if not read_only:
            require_writable(path.resolve().parent, "--labels")
        unlabelled = open_data(labels="none", group="none")
        table = cls(path, unlabelled, multilabel)
        table._source = _Source(open_data, unlabelled, target and column_name(target), read_only)
        table._load(table._source)
        return table

    @classmethod
    def copy_of(cls, catalog: Catalog, labels: LabelsOption, path: Path) -> LabelTable:
        """A new table with the labels that `catalog` has from `labels`. One table keeps its other cells too."""
        table = cls(path, catalog, multilabel=catalog.findings is not None)
        files = [Path(each).expanduser() for each in label_files(labels) if each.lower() != "none"]
        sheet = read_sheet(files[0], catalog) if len(files) == 1 else None
        if sheet is not None and sheet.reading.kind == "table" and not predictions.holds_predictions(sheet):
            candidates = (catalog.target_name, *OWN_HEADERS)
            table.column = next((name for name in candidates if name in sheet.places), None) or "label"
            table._take(Spreadsheet.of_cells(sheet), sheet, _labels_of(catalog))
        else:
            table._take_columns(with_splits=len(files) > 1)
        return table

    # Reading

    def refresh(self) -> None:
        """Take in what another program has written since."""
        if self._is_gone():
            raise TableGoneError(
                f"{self.name} is gone: it was moved, deleted or emptied. Put it back, or save the table there again."
            )
        try:
            if self._source and self._stamp != self._current_stamp():
                self._load(self._source)
            self.notes = self._current_companion().notes
        except InputError as error:
            raise TableUnusableError(f"{error} Labels wait until that is mended.") from None

    def waiting(self) -> dict[str, str]:
        """The images whose rows ask for a label, with how each was chosen."""
        empty = {path: entry.chosen_by for path, entry in self.entries.items() if entry.labels is None}
        asked = {path: chosen_by for path, chosen_by in empty.items() if chosen_by}
        bare = [path for path in empty if sum(map(bool, self._rows[path][0].cells)) == 1]
        # A short list of bare paths is a selection. A long one only lists the folder.
        if len(bare) < len(self.catalog.ids) / 2:
            return asked | dict.fromkeys(bare, USER)
        return asked

    def _current_stamp(self) -> tuple[int, ...]:
        if not self.path.exists():
            return ()
        status = self.path.stat()
        return status.st_mtime_ns, status.st_size, status.st_ino

    def _is_gone(self) -> bool:
        return self.on_disk and not (self.path.exists() and self.path.stat().st_size)

    def _load(self, source: _Source) -> None:
        stamp = self._current_stamp()
        content = self.path.read_bytes() if self.path.is_file() else b""
        if content.removeprefix(codecs.BOM_UTF8).strip() or self.path.is_dir():
            self._load_rows(source, content)
        else:
            self.catalog = source.open_data(labels="none")
            self.column = source.target or "label"
            self._take(Spreadsheet.new(["path"], "\t" if self.path.suffix.lower() == ".tsv" else ","), None, {})
            self.notices = [Notice("label-column", self._where_saved(None, carried=False))]
        if source.read_only:
            self.notices = []
        self.notes = self._companion.notes
        self._stamp = stamp

    def _load_rows(self, source: _Source, content: bytes) -> None:
        sheet = read_sheet(self.path, source.unlabelled)
        if sheet.reading.delimiter and not source.read_only:
            spreadsheet = Spreadsheet.as_typed(sheet, content)
        elif source.read_only or not sheet.rows:
            spreadsheet = Spreadsheet.of_cells(sheet)
        else:
            raise InputError(f"{self.name} cannot be edited without changing its other cells. {_COPY_REMEDY}")

        column = _label_column(sheet, source.target)
        exists = column in sheet.places
        if not sheet.rows:
            catalog = source.open_data(labels="none")
        elif exists and column != predictions.GIVEN:  # which the reader knows as `label`
            catalog = source.open_data(labels=self.path, target=column)
        else:
            catalog = source.open_data(labels=self.path)
        # Labels from other columns are carried into a new one, which every command then reads in their place.
        carried = not exists and catalog.tabular and _may_be_carried(catalog.target_name, sheet, source)
        labelled = bool(sheet.rows) and (exists or carried)

        self._companion = Companion.of(self.path)
        self.catalog = catalog
        self.column = column
        self.multilabel |= labelled and catalog.findings is not None
        vocabulary = catalog.vocabularies.get(column, Vocabulary())
        self.multilabel |= vocabulary.multilabel
        self._names |= vocabulary.classes
        self._take(spreadsheet, sheet, _labels_of(catalog) if labelled else {})
        self.notices = [Notice("label-column", self._where_saved(sheet, carried))]
        self.on_disk = True

    def _take(self, spreadsheet: Spreadsheet, sheet: Sheet | None, labels: Mapping[str, Names]) -> None:
        """Start from these rows, in which the images have these labels."""
        self._spreadsheet = spreadsheet
        self._rows = defaultdict(list)
        self._added = set()
        self._corrected = set()
        self.entries = {}
        if sheet is not None:
            self._take_rows(sheet, labels)
        self.entries |= {path: LabelRow(names) for path, names in labels.items() if path not in self.entries}
        self._outdated = {path: entry for path, entry in self.entries.items() if self._is_outdated(path, entry)}

    def _take_rows(self, sheet: Sheet, labels: Mapping[str, Names]) -> None:
        catalog = self.catalog
        vocabulary = catalog.vocabularies.get(catalog.target_name or self.column)
        value = cell_reader(vocabulary)
        source_column = self.column if self.column in sheet.places or not labels else catalog.target_name or ""
        for (line, cells), image in zip(sheet.rows, sheet.images, strict=True):
            chosen_by = sheet.cell(cells, CHOSEN_BY)
            if image is not None:
                path = catalog.ids[image]
                entry = LabelRow(labels.get(path), catalog.chosen_by[image] if catalog.chosen_by else chosen_by)
            else:
                path = cell_at(cells, sheet.paths)
                text = value(sheet.cell(cells, source_column))
                if not (path and text) or path in self.entries:
                    continue
                findings = findings_among(text, catalog.separator, vocabulary or Vocabulary())
                entry = LabelRow(findings if self.multilabel else (text,), chosen_by)
            self._rows[path].append(self._spreadsheet.by_line[line])
            self.entries[path] = entry
        if self.column == predictions.GIVEN and predictions.holds_predictions(sheet):
            self._corrected = {self._spreadsheet.by_line[line] for line in predictions.corrected_lines(sheet)}

    def _take_columns(self, with_splits: bool) -> None:
        """Start from the catalogue alone, with a row for each image of which it knows something."""
        catalog = self.catalog
        others = dict(list(catalog.columns.items())[1:])
        if catalog.group_name and catalog.groups and not (catalog.parts and catalog.group_name in GROUPINGS):
            others[catalog.group_name] = catalog.groups
        if with_splits and not catalog.held_out and len(set(catalog.splits)) > 1:
            others["split"] = list(catalog.splits)
        self._spreadsheet = Spreadsheet.new(["path", "label", *others])
        labels = _labels_of(catalog)
        for image, path in enumerate(catalog.ids):
            entry = LabelRow(labels.get(path), catalog.chosen_by[image] if catalog.chosen_by else "")
            cells = [text_cell(values[image] or "") for values in others.values()]
            if entry != LabelRow() or any(cells):
                row = self._spreadsheet.add_row(path)
                row.cells[2:] = cells
                self._rows[path] = [row]
                self.entries[path] = self._outdated[path] = entry

    def _cells(self, path: str) -> list[str]:
        """An image's cells in the label column, as they stand."""
        place = self._spreadsheet.place_of(self.column)
        return ["" if place is None else trimmed(cell_at(row.cells, place)) for row in self._rows.get(path, ())]

    def _is_outdated(self, path: str, entry: LabelRow) -> bool:
        """Its label is not in the column yet, or its findings have another separator than augwise's."""
        if entry.labels is None:
            return False
        cells = self._cells(path)
        if not any(cells):
            return True
        if not self.multilabel:
            return False
        return {name for cell in cells for name in findings_in(plain_text(cell))} != set(entry.labels)

    def _where_saved(self, sheet: Sheet | None, carried: bool) -> str:
        notice = f"Labels are saved in the column '{self.column}' of {self.name}."
        if sheet is None or self.column in sheet.places:
            return notice
        if carried and self.catalog.target_name in sheet.places:
            source = self.catalog.target_name
            return f"{notice} It is new, and starts as a copy of '{source}'. To edit that instead, give --target."
        others = [title for title in sheet.titles.values() if column_name(title) != CHOSEN_BY]
        return f"{notice} It is new. To label in one of {listing(others)} instead, give --target." if others else notice

    # Writing

    def write(self, changes: Rows) -> None:
        """On disk when this returns. If it fails, neither the file nor `entries` has changed."""
        self.refresh()
        self._write(changes)

    def ask(self, chosen_by: Mapping[str, str]) -> None:
        """Save the table with these images last, to be filled in. One that has a row takes its other cells along."""
        spreadsheet = self._spreadsheet
        moved = {row for path in chosen_by for row in self._rows.get(path, ())}
        spreadsheet.records = [row for row in spreadsheet.records if row not in moved]
        for path in chosen_by:
            if self._rows.get(path):
                spreadsheet.records += self._rows[path]
                for row in self._rows[path]:
                    spreadsheet.put(row, spreadsheet.paths, path_cell(path))
            else:
                self._rows[path] = [spreadsheet.add_row(path)]
        self._write({path: LabelRow(self.entries.get(path, LabelRow()).labels, how) for path, how in chosen_by.items()})

    def save(self) -> None:
        """Write a table that is gone back to its place. A file that is there is never replaced by older rows."""
        if not self._is_gone():
            self.refresh()
        self._write({})

    def save_notes(self, notes: Mapping[str, Any]) -> None:
        """`notes` is back after a restart."""
        self._save_companion(self._current_companion().model_copy(update={"notes": dict(notes)}))
        self.notes = self._companion.notes

    def _write(self, changes: Rows) -> None:
        entries = {path: entry for path, entry in self.entries.items() if path not in changes} | dict(changes)
        self._stamp = _UNSAVED
        labels = self._spreadsheet.column(self.column)
        chosen_by = self._spreadsheet.column(CHOSEN_BY)
        for path, entry in (self._outdated | self._captured(changes) | dict(changes)).items():
            if entry == LabelRow() and (path in self._added or not self._rows.get(path)):
                self._remove_row(path)
                del entries[path]
            else:
                self._put(path, entry, labels, chosen_by)

        # The companion goes first. It covers earlier versions of the table too, which an editor may save again.
        self._names |= _classes_in(self.entries) | _classes_in(entries)
        companion = self._current_companion()
        if self._names or self.multilabel:
            written = WrittenColumn(classes=sorted(self._names), multilabel=self.multilabel)
            companion = companion.model_copy(update={"columns": companion.columns | {self.column: written}})
        self._save_companion(companion)
        self._spreadsheet.save(self.path)
        self.entries = entries
        self._outdated = {}
        self._stamp = self._current_stamp()
        self.on_disk = True

    def _captured(self, changes: Rows) -> dict[str, LabelRow]:
        """The rows that a new class would change the meaning of, as `NA` does to cells that meant no label."""
        new = _classes_in(changes) - _classes_in(self.entries)
        if not new:
            return {}
        value = cell_reader(Vocabulary(frozenset(new)))
        return {
            path: entry for path, entry in self.entries.items() if not new.isdisjoint(map(value, self._cells(path)))
        }

    def _put(self, path: str, entry: LabelRow, labels: int, chosen_by: int) -> None:
        spreadsheet = self._spreadsheet
        if not self._rows.get(path):
            self._rows[path] = [spreadsheet.add_row(path)]
            self._added.add(path)
        cell = label_cell(entry.labels, self.multilabel)
        for row in self._rows[path]:
            spreadsheet.put(row, labels, cell)
            spreadsheet.put(row, chosen_by, text_cell(entry.chosen_by))
            if row in self._corrected:  # or the correction would overrule this label
                spreadsheet.put(row, spreadsheet.column("label"), cell)

    def _remove_row(self, path: str) -> None:
        for row in self._rows.pop(path, ()):
            self._spreadsheet.records.remove(row)
        self._added.discard(path)

    def _current_companion(self) -> Companion:
        """Another augwise may have added to it. One that an earlier table of this name left is not taken up."""
        if self.on_disk and self.path.exists() and companion_path(self.path).exists():
            return Companion.of(self.path)
        return self._companion

    def _save_companion(self, companion: Companion) -> None:
        exists = companion_path(self.path).exists()
        unchanged = self.on_disk and companion == Companion.of(self.path)
        if not unchanged and (exists or companion != Companion()):
            companion.save(self.path)
        self._companion = companion


def _label_column(sheet: Sheet, target: str | None) -> str:
    if predictions.holds_predictions(sheet) and target in (None, "label"):
        return predictions.GIVEN
    return target or next((name for name in sheet.places if name in OWN_HEADERS), "label")


def _may_be_carried(column: str | None, sheet: Sheet, source: _Source) -> bool:
    """Whether the column that the other commands read holds the labels so far."""
    if column is None or source.target not in (None, "label"):
        return False
    if _HOLDS_LABELS.fullmatch(column) or sheet.reading.kind != "table":
        return True
    # The first releases wrote into any column whose name mentions labels.
    return CHOSEN_BY in sheet.places and bool(LABEL_LIKE.search(column))


def _labels_of(catalog: Catalog) -> dict[str, Names]:
    if catalog.findings is not None:
        return {path: names for path, names in zip(catalog.ids, catalog.findings, strict=True) if names is not None}
    names = next(iter(catalog.columns.values()), ())
    return {path: (name,) for path, name in zip(catalog.ids, names, strict=False) if name}


def _classes_in(entries: Rows) -> set[str]:
    return {name for entry in entries.values() for name in entry.labels or ()}
