"""Recognise a table of labels: its delimiter, its header, and the column that names the images."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from augwise.data.catalog import File
from augwise.data.labels.columns import column_name
from augwise.data.labels.csv import Row
from augwise.data.labels.formats import readings
from augwise.data.labels.paths import Matcher, looks_like_a_file
from augwise.errors import InputError, listing

_PATH_HEADER = re.compile(r"(image|img|file|relative)?[ _-]?(path|name|file|filename|id)?")
_ROWS_TO_RECOGNISE = 2000


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]  # below the header
    paths: int  # the column that names the images
    titles: dict[int, str]  # of the other columns, as written
    matcher: Matcher
    folder: str | None  # where paths start above DATA in several folders: the one that is DATA


def read_sheet(path: File, ids: Sequence[str], data: str) -> Sheet:
    """`ids` are the paths of the images that the table may name, and `data` is the name of their source."""
    rows, place = _recognised(path, ids, data)
    matcher = Matcher(ids, (cell_at(cells, place) for _, cells in rows))
    names, rows = _header(rows, place, matcher, path)
    for line, cells in rows:
        swallowed = (word for cell in cells for word in re.split(r"[,;|\t\n]", cell.partition("\n")[2]))
        if any(map(looks_like_a_file, swallowed)):
            raise InputError(f"In {path}, a quote before line {line} takes in the rows after it. Close or remove it.")
    above = {matcher.folder_above(cell_at(cells, place)) for _, cells in rows} - {None}
    own = Path(data).absolute().name.casefold()
    if len(above) > 1 and own not in above:
        raise InputError(
            f"{path} names files in several folders ({listing(sorted(map(str, above)))}), and {data} could be "
            "any of them. Give the folder that holds them all."
        )
    return Sheet(rows, place, names, matcher, own if len(above) > 1 else None)


def cell_at(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _recognised(path: File, ids: Sequence[str], data: str) -> tuple[list[Row], int]:
    """The delimiter and the column are those under which most images are named."""
    best: tuple[tuple[int, int, int], list[Row], int] = ((0, 0, 0), [], 0)
    tied = None
    for rows in readings(path):
        if len(rows) == 1 and [cell.casefold() for cell in rows[0][1][:2]] == ["path", "label"]:
            return rows, 0  # a table that nobody has begun to fill
        sample = [cells for _, cells in rows[:: 1 + len(rows) // _ROWS_TO_RECOGNISE]]
        matcher = Matcher(ids, (cell for cells in sample for cell in cells))
        for place in range(max(map(len, sample), default=0)):
            named = {cell for cells in sample if matcher.find(cell := cell_at(cells, place))}
            titles = {title for _, cells in rows[:10] if _is_path_header(title := cell_at(cells, place).casefold())}
            # Row numbers and class numbers match files that are named by number, so a full name or a title wins.
            merit = (sum(map(looks_like_a_file, named)), bool(titles) + bool(titles - {"id"}), len(named))
            if named and max(map(len, sample)) > 1 and merit > best[0]:
                best, tied = (merit, rows, place), None
            elif merit == best[0] and rows is best[1]:
                pairs = ([matcher.find(cell_at(cells, each)) for each in (place, best[2])] for cells in sample)
                tied = place if any(first != second for first, second in pairs) else tied
    if not best[1]:
        raise InputError(
            f"{path} labels no image in {data}. Give it a column of paths such as '{next(iter(ids), 'a.png')}', "
            "and a column of labels."
        )
    if tied is not None:
        raise InputError(f"Columns {best[2] + 1} and {tied + 1} of {path} both name images. Title one of them 'path'.")
    return best[1], best[2]


def _is_path_header(cell: str) -> bool:
    return bool(cell and _PATH_HEADER.fullmatch(cell.casefold()))


def _header(rows: list[Row], place: int, matcher: Matcher, path: File) -> tuple[dict[int, str], list[Row]]:
    paths = [cell_at(cells, place) for _, cells in rows]
    first = next((n for n, cell in enumerate(paths) if matcher.find(cell) and not _is_path_header(cell)), len(rows))
    above = [n for n in range(first) if sum(map(bool, rows[n][1])) > 1 and not looks_like_a_file(paths[n])]
    if not above:
        used = sorted({column for _, cells in rows[first:] for column, cell in enumerate(cells) if cell} - {place})
        marks = len(used) > 2 and all(cell_at(cells, n) in ("0", "1") for _, cells in rows[first:] for n in used)
        return {column: f"column {column + 1}" if n or marks else "label" for n, column in enumerate(used)}, rows
    number = ([n for n in above if _is_path_header(paths[n])] or above)[-1]
    header = rows[number][1]
    names = {column: cell for column, cell in enumerate(header) if cell and column != place}
    for name, count in Counter(map(column_name, names.values())).items():
        if count > 1:
            raise InputError(f"{path} has {count} columns named '{name}'. Rename all but one.")
    for line, cells in rows[number + 1 :]:
        if any(cells[len(header) :]):
            raise InputError(f"In {path}, line {line} has more cells than the header. Quote the one with a delimiter.")
    return names, [row for row in rows[number + 1 :] if row[1] != header]
