"""The cells of a CSV file, however a person or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from augwise.errors import InputError

_DELIMITERS, _MOST_BYTES = ",;\t|", 1 << 30
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Row = tuple[int, list[str]]  # its line in the file, and its trimmed cells


def readings(path: Path) -> Iterator[list[Row]]:
    """The rows that are not empty, under each delimiter that the file may have."""
    text = unicodedata.normalize("NFC", _read_text(path))
    for delimiter in [mark for mark in _DELIMITERS if mark in text] or ",":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip().strip("\0\u200b\ufeff") for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"Cannot read {path} near line {reader.line_num}: {error}. Check its quotes.") from None
        yield [row for row in rows if any(row[1])]


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over 1 GB, too large for a table of labels. Leave out what is no label.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the labels in {path}: {error.strerror}. Give a CSV file, or none.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook, not text. Save its sheet as CSV, and give that.")
    encodings = [name for mark, name in _MARKS.items() if content.startswith(mark)]
    if content.count(0) > len(content) / 8:
        encodings.append("utf-16-le" if content[1::2].count(0) > content[::2].count(0) else "utf-16-be")
    for encoding in (*encodings, "utf-8-sig", "cp1252"):
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
