"""CSV files in which users' names stay text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from augwise.storage.files import atomic_writer

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_writer(path) as file:
        writer = csv.writer(text := io.TextIOWrapper(file, encoding="utf-8", newline=""))
        writer.writerow(header)
        writer.writerows(rows)
        text.detach()


def path_cell(path: str) -> str:
    """A spreadsheet does not run this as a formula, no reader trims its start, and it still finds the file."""
    invisible = path.startswith(" ") or not path[:1].isprintable()
    return "./" + path if invisible or path.startswith(_FORMULA_STARTS) else path


def text_cell(text: str) -> str:
    """A spreadsheet does not run this as a formula. `plain_text` undoes it."""
    return "'" + text if text.lstrip(" '").startswith(_FORMULA_STARTS) else text


def plain_text(cell: str) -> str:
    return cell[1:] if text_cell(cell[1:]) == cell else cell
