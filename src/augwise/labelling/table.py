"""The user's table of labels, edited in place. Only label cells and `chosen_by` ever change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from augwise.data.catalog import Catalog
from augwise.data.labels.columns import LABEL_HEADERS, LABEL_LIKE, column_name
from augwise.data.labels.findings import findings_cell
from augwise.data.labels.header import cell_at
from augwise.errors import InputError, listing
from augwise.labelling.spreadsheet import COPY_REMEDY, TEXT_SUFFIXES, Spreadsheet, open_spreadsheet
from augwise.prediction.expectation import USER
from augwise.prediction.selection import CHOSEN_BY
from augwise.storage.files import require_writable
from augwise.storage.tables import text_cell

Names = tuple[str, ...]


class Entry(NamedTuple):
    labels: Names | None = None  # one class, or any number of findings
    chosen_by: str = ""


class LiveTable:
    """`entries` has, by image, what the file holds. The labels in it are those that every other command would read."""

    column: str
    _sheet: Spreadsheet
    _stamp: tuple[int, ...]
    _to_rewrite: dict[str, Entry]

    def __init__(
        self,
        path: Path,
        open_data: Callable[..., Catalog],
        target: str | None = None,
        multilabel: bool = False,
        read_only: bool = False,
    ) -> None:
        """`open_data` gives the catalogue of the images under the keywords `labels`, `target` and `group`."""
        if path.is_dir() or (path.suffix.lower() not in TEXT_SUFFIXES and not (read_only and path.exists())):
            raise InputError(
                f"--labels {path} must name a file ending in .csv, which need not exist yet. {COPY_REMEDY}"
            )
        self.name, self.path, self.multilabel = str(path), path.resolve(), multilabel
        if not read_only:
            require_writable(self.path.parent, "--labels")
        self._open_data, self._target, self._read_only = open_data, target and column_name(target), read_only
        self._unlabelled = open_data(labels="none", group=None)
        self._load()

    def refresh(self) -> bool:
        """Take in what another program has written since. True if there was something."""
        if self._stamp == self._current_stamp():
            return False
        self._load()
        return True

    def waiting(self) -> dict[str, str]:
        """The images whose rows ask for a label, with how each was chosen."""
        empty = {path: entry.chosen_by for path, entry in self.entries.items() if entry.labels is None}
        asked = {path: how for path, how in empty.items() if how}
        bare = [path for path in empty if sum(map(bool, self._sheet.rows_of[path][0])) == 1]
        # A short list of bare paths is a selection. A long one only lists the folder.
        return asked | dict.fromkeys(bare if len(bare) < len(self._unlabelled.ids) / 2 else (), USER)

    def write(self, changes: Mapping[str, Entry]) -> None:
        """On disk when this returns. If it fails, neither the file nor `entries` has changed."""
        sheet, self._stamp = self._sheet, (-1,)  # until it is saved, the sheet differs from the file
        labels, chosen_by = sheet.column(self.column), sheet.column(CHOSEN_BY)
        for path, entry in (self._to_rewrite | dict(changes)).items():
            if entry == Entry() and path in self._added:
                own = sheet.rows_of.pop(path)[0]
                sheet.rows = [row for row in sheet.rows if row is not own]
                self._added.remove(path)
                continue
            if not sheet.rows_of[path]:
                self._added.add(path)
            sheet.put(path, labels, self._cell(entry.labels))
            sheet.put(path, chosen_by, entry.chosen_by)
        sheet.save(self.path)
        self._stamp, self._to_rewrite = self._current_stamp(), {}
        for path, entry in changes.items():
            self.entries.pop(path, None)  # so that the latest comes last
            if sheet.rows_of[path]:
                self.entries[path] = entry

    def _cell(self, labels: Names | None) -> str:
        return "" if labels is None else text_cell(findings_cell(labels) if self.multilabel else labels[0])

    def _current_stamp(self) -> tuple[int, ...]:
        if not self.path.exists():
            return ()
        status = self.path.stat()
        return status.st_mtime_ns, status.st_size, status.st_ino

    def _load(self) -> None:
        stamp, sheet = self._current_stamp(), open_spreadsheet(self.path, self._unlabelled, self._read_only)
        column = self._target or _label_column(sheet.titles)
        exists = column in sheet.titles
        if sheet.rows_of:
            named = exists and column != "given_label"  # which the reader knows as `label`
            catalog = self._open_data(labels=self.path, target=column if named else None)
        else:
            catalog = self._open_data(labels="none")
        # Labels from 0/1 columns are carried into the new column, which every command then reads in their place.
        has_labels = bool(sheet.rows_of) and (exists or (catalog.target_name == column and catalog.tabular))
        self.multilabel |= has_labels and catalog.findings is not None
        labels = _labels_of(catalog) if has_labels else {}
        how = sheet.titles.index(CHOSEN_BY) if CHOSEN_BY in sheet.titles else None
        self.entries = {
            path: Entry(labels.get(path), "" if how is None else cell_at(rows[0], how).strip())
            for path, rows in sheet.rows_of.items()
        }
        # A column of findings must have one separator, so the first save gives it augwise's.
        rewritten = self.entries if self.multilabel or not exists else {}
        self._to_rewrite = {path: entry for path, entry in rewritten.items() if entry.labels is not None}
        self.catalog, self._sheet, self.column, self._stamp = catalog, sheet, column, stamp
        self._added: set[str] = set()
        self.notices = []
        if sheet.rows_of and not exists and not self._read_only:
            others = [title for place, title in enumerate(sheet.titles) if title and place != sheet.paths]
            self.notices.append(
                f"{self.name} gains the column '{column}'. To label in one of {listing(others)} instead, give --target."
            )


def _label_column(titles: list[str]) -> str:
    if {"label", "confidence", "given_label"} <= set(titles):  # a table of predictions
        return "given_label"
    known = [title for title in titles if title in LABEL_HEADERS]
    return next(iter(known or filter(LABEL_LIKE.search, titles)), "label")


def _labels_of(catalog: Catalog) -> dict[str, Names | None]:
    if catalog.findings is not None:
        return dict(zip(catalog.ids, catalog.findings, strict=True))
    names = next(iter(catalog.columns.values()), ())
    return {path: (name,) for path, name in zip(catalog.ids, names, strict=False) if name}
