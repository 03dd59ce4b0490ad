"""The cells of a text file, however a person or a spreadsheet saved it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection

from augwise.data.catalog import File
from augwise.data.decode import IMAGE_SUFFIXES
from augwise.errors import InputError

Row = tuple[int, list[str]]  # its last line in the file, and its trimmed cells

DELIMITERS = "\t,;|"
# What spreadsheets and editors save. Among all encodings, a few accented letters would be taken for another's.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Label Studio's export has a whole picture in one cell.
_LONGEST_CELL = 1 << 26
_MOST_BYTES = 1 << 30
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+[1-9]\d", re.IGNORECASE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(rf"\d+([-/.])\d+\1\d+( [\d:]+)?|\d+[-. ]+{_MONTH}([-. ]+\d+)?|{_MONTH}[-. ]\d+", re.IGNORECASE)


def content_of(file: File) -> bytes:
    try:
        with file.open("rb") as stream:
            if stream.seekable():
                require_bounded(stream.seek(0, io.SEEK_END), str(file))
                stream.seek(0)
            return stream.read()
    except OSError as error:
        raise InputError(f"Cannot read the labels in {file}: {error.strerror}. Give a CSV file, or none.") from None


def require_bounded(size: int, name: str) -> None:
    if size > _MOST_BYTES:
        raise InputError(f"{name} is over 1 GB, too large for a table of labels. Leave out what is no label.")


def text_of(file: File) -> str:
    return as_text(content_of(file), str(file))


def as_text(content: bytes, name: str) -> str:
    import chardet

    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.") from None


def trimmed(cell: str) -> str:
    return cell.strip().strip("\0\u200b\ufeff")


def looks_like_a_file(cell: str) -> bool:
    return cell[1:].lower().endswith(IMAGE_SUFFIXES)  # a suffix alone is no name


def spoilt_ids(cells: Collection[str], dates: bool = True) -> str:
    """What to say if a spreadsheet has taken some of these ids for numbers, or for `dates`."""
    remedy = "Fill the column again from its source, formatted as text."
    if rounded := next(filter(_ROUNDED.fullmatch, cells), None):
        return f"A spreadsheet has rounded long ids to numbers such as {rounded}, and their digits are lost. {remedy}"
    if dates and (date := next(filter(_DATE.fullmatch, cells), None)):
        return f"A spreadsheet may have turned ids into dates such as {date}. {remedy}"
    return ""


def delimited(text: str, delimiter: str, name: str) -> list[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, list(map(trimmed, row))) for row in reader]
    except csv.Error as error:
        raise InputError(f"Cannot read {name} near line {reader.line_num}: {error}. Check its quotes.") from None


def space_separated(text: str) -> list[Row]:
    """A list as Caffe and ImageNet have it. Both a path and a class's name may hold spaces too."""
    rows = [(number, _words(line)) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(rows) > 2 and len(rows[0][1]) == 1:  # a count or a title
        rows = rows[1:]
    widths = {len(cells) for _, cells in rows[1:]}
    if len(widths) == 1:
        number, first = rows[0]
        width = widths.pop()
        has_header = not any(map(looks_like_a_file, first)) and not re.search(r"\d", first[0])
        if has_header and width > 2 and len(first) == width - 1:  # the column of paths has no title
            return [(number, ["path", *first]), *rows[1:]]
        names_have_spaces = any(len(cells) > 2 and cells[1].isalpha() for _, cells in rows)
        if has_header or not names_have_spaces:
            return rows
    return [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows]


def _words(line: str) -> list[str]:
    """The first is the path, up to a file's suffix."""
    words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
    end = next((place + 1 for place, word in enumerate(words) if looks_like_a_file(word)), len(words))
    return [" ".join(words[:end]), *words[end:]] if end < len(words) else words
