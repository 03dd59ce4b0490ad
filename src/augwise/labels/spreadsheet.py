"""A CSV file that is saved again as it was typed, apart from the cells that were changed."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from augwise.labels.columns import column_name
from augwise.labels.sheet import Sheet, cell_at
from augwise.labels.text import delimited
from augwise.storage.files import atomic_writer
from augwise.storage.tables import path_cell, text_cell

_CRLF = "\r\n"  # the line ending of a new file, as the CSV standard has it


@dataclass(eq=False)
class Record:
    """One row of the file, which may be a title or empty."""

    cells: list[str]
    typed: str | None = None  # its text with quotes and padding, until a cell changes
    ending: str = ""


@dataclass
class Spreadsheet:
    records: list[Record]
    header: Record  # one of the records
    paths: int = 0  # the column that names the images
    delimiter: str = ","
    encoding: str = "utf-8"
    by_line: dict[int, Record] = field(default_factory=dict)  # as the reader of labels numbers them

    @classmethod
    def new(cls, titles: Sequence[str], delimiter: str = ",") -> Spreadsheet:
        header = Record(list(titles))
        return cls([header], header, delimiter=delimiter)

    @classmethod
    def as_typed(cls, sheet: Sheet, content: bytes) -> Spreadsheet:
        """`sheet` was read from the delimited text in `content`."""
        text = sheet.reading.text
        delimiter = sheet.reading.delimiter or ","
        lines = io.StringIO(text, newline="").readlines()
        by_line = {}
        start = 0
        for end, cells in delimited(text, delimiter, str(sheet.source)):
            by_line[end] = _typed_record("".join(lines[start:end]), cells, delimiter)
            start = end
        records = list(by_line.values())
        if sheet.header_line is None:
            header = Record(_titles(sheet))
            records.insert(records.index(by_line[sheet.rows[0][0]]), header)
        else:
            header = by_line[sheet.header_line]
        # Excel needs the mark to read UTF-8, so a file that had one, or another encoding, gets it.
        encoding = "utf-8" if text.encode() == content else "utf-8-sig"
        return cls(records, header, sheet.paths, delimiter, encoding, by_line)

    @classmethod
    def of_cells(cls, sheet: Sheet) -> Spreadsheet:
        """Any table, such as a workbook, as a plain CSV file with the column `path`."""
        spreadsheet = cls.new(_titles(sheet))
        spreadsheet.paths = sheet.paths
        if "\n" in sheet.reading.text and _CRLF not in sheet.reading.text:
            spreadsheet.header.ending = "\n"
        for line, cells in sheet.rows:
            padded = [cell_at(cells, place) for place in range(len(spreadsheet.header.cells))]
            record = Record([cell if sheet.reading.delimiter else _as_text_or_number(cell) for cell in padded])
            record.cells[sheet.paths] = path_cell(padded[sheet.paths])
            spreadsheet.records.append(record)
            spreadsheet.by_line[line] = record
        return spreadsheet

    def __post_init__(self) -> None:
        self._places = {column_name(title): place for place, title in enumerate(self.header.cells)}

    def place_of(self, name: str) -> int | None:
        return self._places.get(name)

    def column(self, name: str) -> int:
        """Its place. A new column goes to the right of every cell."""
        if name not in self._places:
            place = max(len(record.cells) for record in self.records)
            for record in self.records[self.records.index(self.header) :]:
                if record.cells:
                    self._widen(record, place + 1)
            self.put(self.header, place, name)
            self._places[name] = place
        return self._places[name]

    def add_row(self, image: str) -> Record:
        record = Record([""] * len(self.header.cells))
        record.cells[self.paths] = path_cell(image)
        self.records.append(record)
        return record

    def put(self, record: Record, place: int, cell: str) -> None:
        if cell_at(record.cells, place) != cell:
            self._widen(record, place + 1)
            record.cells[place] = cell
            record.typed = None

    def _widen(self, record: Record, width: int) -> None:
        missing = max(0, width - len(record.cells))
        record.cells += [""] * missing
        if record.typed is not None:
            record.typed += self.delimiter * missing

    def save(self, path: Path) -> None:
        usual_ending = next((record.ending for record in self.records if record.ending), _CRLF)
        lines = []
        for record in self.records:
            if record.typed is None:
                text = io.StringIO()
                csv.writer(text, delimiter=self.delimiter).writerow(record.cells)
                record.typed = text.getvalue().removesuffix(_CRLF)
            lines.append(record.typed + (record.ending or usual_ending))
        mode = path.stat().st_mode if path.exists() else None
        with atomic_writer(path) as file:
            file.write("".join(lines).encode(self.encoding))
        if mode is not None:
            with suppress(OSError):  # some shared drives have no permissions
                path.chmod(mode)


def _typed_record(text: str, trimmed_cells: list[str], delimiter: str) -> Record:
    typed = text.removesuffix("\n").removesuffix("\r")
    cells = next(csv.reader(io.StringIO(typed, newline=""), delimiter=delimiter), [])
    if len(cells) != len(trimmed_cells) or any(cell.lstrip().startswith('"') for cell in cells):
        # There is a space before a quote.
        cells = next(csv.reader(io.StringIO(typed, newline=""), delimiter=delimiter, skipinitialspace=True))
    return Record(cells, typed, text[len(typed) :])


def _titles(sheet: Sheet) -> list[str]:
    """One for every column that is used, and only the column of paths is `path`."""
    used = {place for _, cells in sheet.rows for place, cell in enumerate(cells) if cell}
    titles = {place: f"column {place + 1}" for place in used}
    for place, title in sheet.titles.items():
        titles[place] = f"{title} {place + 1}" if column_name(title) == "path" else title
    titles[sheet.paths] = "path"
    return [titles.get(place, "") for place in range(max(titles) + 1)]


def _as_text_or_number(cell: str) -> str:
    return cell if cell.lstrip("+-").replace(".", "", 1).isdigit() else text_cell(cell)
