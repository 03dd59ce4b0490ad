"""The cells of a text file, however a person or a spreadsheet saved it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress

from augwise.data.labels.paths import looks_like_a_file
from augwise.errors import InputError

Row = tuple[int, list[str]]  # its line in the file, and its trimmed cells
# Nearly any bytes pass for Windows-1252, which so comes last, and for UTF-16, which is on offer only beside zeros.
_NARROW, _WIDE = ["utf_8", "cp1252"], ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_DELIMITERS, _LINES_SNIFFED = "\t;,|", 10


def as_text(content: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    encodings = _WIDE if b"\0" in content.rstrip(b"\0") else _NARROW
    matches = from_bytes(content, cp_isolation=encodings, threshold=10, preemptive_behaviour=False)
    if (match := min(matches, key=lambda each: each.encoding == "cp1252", default=None)) is None:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
    return unicodedata.normalize("NFC", str(match))


def delimited(text: str, name: str) -> Iterator[list[Row]]:
    """The rows under each delimiter that a line suggests. Titles and notes may suggest another than the table's."""
    lines, sniffer, delimiters = [line for line in text.splitlines() if line.strip()], csv.Sniffer(), set()
    sniffer.preferred = list(_DELIMITERS)
    for line in lines[:_LINES_SNIFFED] + lines[-_LINES_SNIFFED:]:
        with suppress(csv.Error):  # a line of one cell
            delimiters.add(sniffer.sniff(line[:1000], _DELIMITERS).delimiter)
    for delimiter in sorted(delimiters):
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            yield [(reader.line_num, [cell.strip().strip("\0\u200b\ufeff") for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"Cannot read {name} near line {reader.line_num}: {error}. Check its quotes.") from None


def space_separated(text: str) -> list[Row]:
    """A list as Caffe and ImageNet have it. Both a path and a class's name may hold spaces too."""
    rows = [(number, _words(line)) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(rows) > 2 and len(rows[0][1]) == 1:  # a count or a title
        rows = rows[1:]
    if len(widths := {len(cells) for _, cells in rows[1:]}) == 1:
        (number, first), width = rows[0], widths.pop()
        has_header = not any(map(looks_like_a_file, first)) and not re.search(r"\d", first[0])
        if has_header and width > 2 and len(first) == width - 1:  # the column of paths has no title
            return [(number, ["path", *first]), *rows[1:]]
        if has_header or not any(len(cells) > 2 and cells[1].isalpha() for _, cells in rows):
            return rows
    return [(number, [cells[0], " ".join(cells[1:])]) for number, cells in rows]


def _words(line: str) -> list[str]:
    words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line)]
    end = next((place + 1 for place, word in enumerate(words) if looks_like_a_file(word)), len(words))
    return [" ".join(words[:end]), *words[end:]] if end < len(words) else words
