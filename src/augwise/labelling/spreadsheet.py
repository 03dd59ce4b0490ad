"""A CSV file that is saved again as it was typed, apart from the cells that were changed."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from augwise.data.catalog import Catalog
from augwise.data.labels.columns import column_name
from augwise.data.labels.csv import as_text
from augwise.data.labels.header import Sheet, cell_at, read_sheet
from augwise.errors import InputError
from augwise.storage.files import atomic_writer
from augwise.storage.tables import path_cell

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
COPY_REMEDY = "Give a plain CSV file, such as `augwise suggest` writes from any table."
_DELIMITERS = ",;\t|"


@dataclass
class Spreadsheet:
    """The cells as they were typed, where the reader of labels trims them and drops titles and empty lines."""

    rows: list[list[str]]  # all of the file
    header: list[str]  # one of the rows
    delimiter: str
    encoding: str
    paths: int = 0  # the column that names the images
    rows_of: dict[str, list[list[str]]] = field(default_factory=lambda: defaultdict(list))  # by image

    @property
    def titles(self) -> list[str]:
        return [column_name(title) for title in self.header]

    def column(self, title: str) -> int:
        """Its place. A new column goes to the right of every cell."""
        if title not in self.titles:
            width = max(map(len, self.rows))
            for row in filter(None, self.rows[self.rows.index(self.header) :]):
                row += [""] * (width + 1 - len(row))
            self.header[-1] = title
        return self.titles.index(title)

    def put(self, path: str, column: int, cell: str) -> None:
        if not self.rows_of[path]:
            self.rows.append([path_cell(path) if place == self.paths else "" for place in range(len(self.header))])
            self.rows_of[path].append(self.rows[-1])
        for row in self.rows_of[path]:
            row += [""] * (column + 1 - len(row))
            row[column] = cell

    def save(self, path: Path) -> None:
        csv.writer(text := io.StringIO(), delimiter=self.delimiter).writerows(self.rows)
        with atomic_writer(path) as file:
            file.write(text.getvalue().encode(self.encoding))
            mode = path.stat().st_mode if path.exists() else None
        if mode is not None:
            with suppress(OSError):  # some shared drives have no permissions
                path.chmod(mode)


def open_spreadsheet(path: Path, catalog: Catalog, read_only: bool) -> Spreadsheet:
    """The file need not exist. If it is only read, it may be any table of labels, such as a workbook."""
    content = path.read_bytes() if path.exists() else b""
    if not content.strip():
        return Spreadsheet([header := ["path"]], header, "\t" if path.suffix.lower() == ".tsv" else ",", "utf-8")
    text = as_text(content, str(path)) if path.suffix.lower() in TEXT_SUFFIXES else ""
    # Excel needs the mark to read UTF-8, so a file that had one, or another encoding, gets it.
    encoding = "utf-8" if unicodedata.normalize("NFC", content.decode(errors="replace")) == text else "utf-8-sig"
    if len(lines := text.strip().splitlines()) == 1:  # a header alone is no table to the reader
        header = next(csv.reader(lines, delimiter=(delimiter := max(_DELIMITERS, key=text.count))))
        if "path" in (titles := list(map(column_name, header))):
            return Spreadsheet([header], header, delimiter, encoding, titles.index("path"))

    sheet = read_sheet(path, catalog.ids, catalog.name)
    delimiter, by_line = (",", dict(sheet.rows)) if read_only else _typed_rows(text, sheet, path)
    rows, above = list(by_line.values()), [row for line, row in by_line.items() if line < sheet.rows[0][0]]
    header = next((row for row in above[::-1] if _has_cells(row, sheet.titles)), [])
    if not header:
        known = sheet.titles | {sheet.paths: "path"}
        rows.insert(len(above), header := [known.get(place, "") for place in range(max(known) + 1)])
    spreadsheet = Spreadsheet(rows, header, delimiter, encoding, sheet.paths)
    for line, cells in sheet.rows:
        if len(found := sheet.matcher.find(named := cell_at(cells, sheet.paths))) > 1:
            raise InputError(f"In {path}, line {line}, '{named}' could be several images. {COPY_REMEDY}")
        if found and sheet.folder in (None, sheet.matcher.folder_above(named) or sheet.folder):
            spreadsheet.rows_of[catalog.ids[found[0]]].append(by_line[line])
    return spreadsheet


def _typed_rows(text: str, sheet: Sheet, path: Path) -> tuple[str, dict[int, list[str]]]:
    """The delimiter under which the text has the cells that the reader found, and its rows by their last line."""
    for delimiter, spaced in itertools.product(_DELIMITERS, (False, True)):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced)
        with suppress(csv.Error):
            numbered = [(reader.line_num, row) for row in reader]
            by_line = dict(numbered)
            if all(_has_cells(by_line.get(line, []), dict(enumerate(cells))) for line, cells in sheet.rows):
                return delimiter, by_line
    raise InputError(f"{path} cannot be edited without changing its other cells. {COPY_REMEDY}")


def _has_cells(row: list[str], cells: Mapping[int, str]) -> bool:
    def bare(cell: str) -> str:
        return re.sub(r"[\s\0\u200b\ufeff]", "", unicodedata.normalize("NFC", cell))

    return all(cell == (typed := cell_at(row, place)) or bare(cell) == bare(typed) for place, cell in cells.items())
