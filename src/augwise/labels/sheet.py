"""Recognise a table of labels: the column that names the images, the header, and the image of each row."""

from __future__ import annotations

import filecmp
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from augwise.data.catalog import Catalog
from augwise.data.names import split_in, telling_words, words
from augwise.data.parts import stack_of
from augwise.errors import InputError, listing
from augwise.labels.columns import column_name
from augwise.labels.formats import LabelSource, Reading, readings
from augwise.labels.groups import group_columns
from augwise.labels.spelling import without_decimal_zero
from augwise.labels.text import Row, looks_like_a_file, spoilt_ids

_PATH_HEADER = re.compile(r"(image|img|file|relative)?[ _-]?(path|name|file|filename|id)?")
_ROWS_TO_RECOGNISE = 2000
# A header may have title rows above it.
_ROWS_WITH_HEADER = 10
# What Label Studio puts before the name of a file that was uploaded, or that it serves from a folder.
_UPLOADED = re.compile(r".*upload/(?:\d+/)?[0-9a-f]{8}-(.+)")
_SERVED = re.compile(r".*local-files/\?d=(.+)|\w+://([^?]+)(?:\?.*)?")

Folders = tuple[str, ...]


@dataclass(frozen=True)
class Sheet:
    source: LabelSource
    reading: Reading
    header_line: int | None
    rows: list[Row]  # below the header
    images: list[int | None]  # the one that each row names, as its place in the catalogue
    paths: int  # the column that names them
    titles: dict[int, str]  # of the other columns, as written
    members: dict[int, list[int]] = field(default_factory=dict)  # by line, if it names a whole stack or group
    grouping: str | None = None  # whose groups the rows name

    @cached_property
    def places(self) -> dict[str, int]:
        """Of the other columns, by their names."""
        return {column_name(title): place for place, title in self.titles.items()}

    def cell(self, cells: list[str], column: str) -> str:
        return cell_at(cells, self.places[column]) if column in self.places else ""

    def of_wholes(self, first: int, wholes: Sequence[list[int]]) -> Sheet:
        """It was matched against a list of names which, from the place `first` on, are of these sets of images."""
        named = zip(self.rows, self.images, strict=True)
        members = {line: wholes[place - first] for (line, _), place in named if place is not None and place >= first}
        images = [None if place is None or place >= first else place for place in self.images]
        return replace(self, images=images, members=members)

    def rows_by_image(self) -> dict[int, list[Row]]:
        """An image's own rows overrule those of its stack."""
        own, shared = defaultdict(list), defaultdict(list)
        for row, image in zip(self.rows, self.images, strict=True):
            if image is not None:
                own[image].append(row)
            for member in self.members.get(row[0], ()):
                shared[member].append(row)
        return {**shared, **own}


def cell_at(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def split_named_by(path: Path) -> str | None:
    return split_in(path.stem) or split_in(path.absolute().parent.name)


def read_sheet(source: LabelSource, catalog: Catalog, scope: Sequence[int] | None = None, folder: str = "") -> Sheet:
    """The table may name the images in `scope`, which lie below `folder`. By default it may name all.

    A row that names a volume or a video stands for all its pages.
    """
    scope = range(len(catalog.ids)) if scope is None else scope
    stacks = defaultdict(list)
    for index in scope if catalog.parts else ():
        if catalog.parts and (stack := stack_of(catalog.parts[index])):
            stacks[stack.name].append(index)
    first = len(catalog.ids)
    splits = [catalog.splits[pages[0]] for pages in stacks.values()]
    with_stacks = replace(catalog, ids=[*catalog.ids, *stacks], splits=[*catalog.splits, *splits])
    sheet = _read_sheet(source, with_stacks, [*scope, *range(first, len(with_stacks.ids))], folder, len(scope))
    return sheet.of_wholes(first, list(stacks.values()))


def _read_sheet(source: LabelSource, catalog: Catalog, scope: Sequence[int], folder: str, count: int) -> Sheet:
    """The first `count` of `scope` are images, and a column of those comes before one of stacks."""
    ids = [catalog.ids[index].removeprefix(folder) for index in scope]
    try:
        reading, paths = _recognised(source, Path(catalog.name, folder), ids[:count])
    except InputError:
        if count == len(ids):
            raise
        reading, paths = _recognised(source, Path(catalog.name, folder), ids[count:])
    matcher = Matcher(ids, (cell_at(cells, paths) for _, cells in reading.rows))
    header_line, titles, rows = _header(reading.rows, paths, matcher, source)
    _require_closed_quotes(rows, matcher, source)

    cells_above = {matcher.folders_above(cell_at(cells, paths)): cell_at(cells, paths) for _, cells in rows}
    cells_above.pop((), None)
    foreign = _foreign_folders(cells_above, matcher, ids, source, catalog, folder)
    split_place = next((place for place, title in titles.items() if column_name(title) == "split"), None)
    file_split = split_named_by(source) if isinstance(source, Path) else None
    images: list[int | None] = []
    for line, cells in rows:
        named = cell_at(cells, paths)
        found = [scope[place] for place in matcher.find(named)]
        if foreign and matcher.folders_above(named) in foreign:
            found = []
        if len(found) > 1:
            split = file_split if split_place is None else split_in(cell_at(cells, split_place))
            found = [index for index in found if catalog.splits[index] == split] or found
        if len(found) > 1:
            raise InputError(
                f"In {source}, line {line}, '{named}' could be any of {listing((catalog.ids[i] for i in found), 3)}. "
                f"Give its path below {catalog.name}."
            )
        images.append(found[0] if found else None)
    return Sheet(source, reading, header_line, rows, images, paths, titles)


# The image that a cell names: by its path, a longer or shorter one, or a bare name


def _parts(path: str) -> list[str]:
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0] if looks_like_a_file(name) else name


def _key(path: str) -> str:
    """Spreadsheets drop the zeros that lead a number, and add them to the month and the day of a date."""
    stem = _folded(_stem(path.replace("\\", "/").rpartition("/")[2]))
    return re.sub(r"^(\d{4})-0?(\d\d?)-0?(\d\d?)$", r"\1-\2-\3", stem).lstrip("0")


def _folded(name: str) -> str:
    """Cells are trimmed, and an editor may change the ending of a line within one."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _local(cell: str) -> str:
    """The path within a URL."""
    return unquote(link[1] or link[2]) if (link := _SERVED.fullmatch(cell)) else cell


def _as_uploaded(path: str) -> str:
    """An upload keeps only the letters, digits, dots and dashes of a name, with underscores for spaces."""
    return re.sub(r"[^-\w.]", "", _parts(path)[-1].replace(" ", "_"))


class Matcher:
    def __init__(self, ids: Sequence[str], cells: Iterable[str]) -> None:
        """Only the images that one of `cells` could name are indexed."""
        cells = set(cells)
        self._ids = ids
        wanted = {_key(each) for cell in cells for each in {cell, _local(cell), without_decimal_zero(cell)}}
        self._uploads: dict[str, list[int]] = defaultdict(list)
        if any(map(_UPLOADED.fullmatch, cells)):
            for index, path in enumerate(ids):
                self._uploads[_as_uploaded(path)].append(index)
        self._whole: dict[str, int] = {}
        self._endings: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(ids):
            if (key := _key(path)) in wanted:
                parts = _parts(path)
                self._whole["/".join(parts)] = index
                for first in range(len(parts)):
                    self._endings["/".join(parts[first:])].append(index)
                    self._loose["/".join([*map(_folded, parts[first:-1]), key])].append(index)

    def find(self, cell: str) -> list[int]:
        """The images that fit best: none, one, or several if the cell is ambiguous."""
        if upload := _UPLOADED.fullmatch(cell):
            with_prefix = self._uploads.get(_as_uploaded(unquote(cell)))
            return with_prefix or self._uploads.get(_as_uploaded(unquote(upload[1])), [])
        forms = dict.fromkeys((cell, _local(cell), without_decimal_zero(cell)))
        return next(filter(None, map(self._find_path, forms)), [])

    def _find_path(self, cell: str) -> list[int]:
        parts = _parts(cell)
        if not parts:
            return []
        exact = "/".join(parts)
        if exact in self._whole:
            return [self._whole[exact]]
        if exact in self._endings:
            return self._endings[exact]
        loose = "/".join([*map(_folded, parts[:-1]), _key(cell)])
        if loose in self._loose:
            return self._loose[loose]
        for first in range(1, len(parts)):
            ending = "/".join(parts[first:])
            if ending in self._whole:
                return [self._whole[ending]]
        return []

    def folders_above(self, cell: str) -> tuple[str, ...]:
        """If the cell's path is longer than its image's: the folders that it names first."""
        found = [] if _UPLOADED.fullmatch(cell) else self.find(cell)
        if not found:
            return ()
        parts = _parts(_local(cell))
        extra = len(parts) - len(_parts(self._ids[found[0]]))
        return tuple(parts[: max(extra, 0)])


# The column of paths


class _Merit(NamedTuple):
    """Row numbers and class numbers match files that are named by number, so a full name or a title wins."""

    titled_path: bool  # which settles it, whatever the labels look like
    file_names: int
    title: int
    images: int


def _recognised(source: LabelSource, data: Path, ids: Sequence[str]) -> tuple[Reading, int]:
    """The reading and the column under which most images are named."""
    best, best_merit, best_place = None, _Merit(False, 0, 0, 0), 0
    tied = None
    seen: list[str] = []
    for reading in readings(source, data, ids):
        rows = reading.rows
        titles = [cell.casefold() for cell in rows[0][1]] if len(rows) == 1 else []
        if "path" in titles:  # a table that nobody has begun to fill
            return reading, titles.index("path")
        sample = [cells for _, cells in rows[:: 1 + len(rows) // _ROWS_TO_RECOGNISE]]
        width = max(map(len, sample), default=0)
        if width < 2:
            continue
        seen += (cell for cells in sample for cell in cells)
        matcher = Matcher(ids, (cell for cells in sample for cell in cells))
        for place in range(width):
            merit = _merit(rows, sample, place, matcher)
            if merit.images and merit > best_merit:
                best, best_merit, best_place = reading, merit, place
                tied = None
            elif merit == best_merit and reading is best and _name_other_images(sample, place, best_place, matcher):
                tied = place
    if best is None:
        examples = list(filter(looks_like_a_file, seen))[:3]
        cause = f"It names files such as {listing(examples)}." if examples else spoilt_ids(seen)
        remedy = f"Give it a column of paths such as '{next(iter(ids), 'a.png')}', and a column of labels."
        raise InputError(" ".join(filter(None, (f"{source} labels no image in {data}.", cause, remedy))))
    if tied is not None:
        raise InputError(
            f"Columns {best_place + 1} and {tied + 1} of {source} both name images. Title one of them 'path'."
        )
    return best, best_place


def _merit(rows: list[Row], sample: list[list[str]], place: int, matcher: Matcher) -> _Merit:
    named = {cell for cell in (cell_at(cells, place) for cells in sample) if matcher.find(cell)}
    top = [[cell.casefold() for cell in cells] for _, cells in rows[:_ROWS_WITH_HEADER]]
    titles = set(filter(_is_path_header, (cell_at(cells, place) for cells in top)))
    header = next((cells for cells in top if "path" in cells), [])  # further down, 'path' is a label
    file_names = sum(map(looks_like_a_file, named))
    return _Merit(cell_at(header, place) == "path", file_names, bool(titles) + bool(titles - {"id"}), len(named))


def _name_other_images(sample: list[list[str]], first: int, second: int, matcher: Matcher) -> bool:
    return any(matcher.find(cell_at(cells, first)) != matcher.find(cell_at(cells, second)) for cells in sample)


def _is_path_header(cell: str) -> bool:
    return bool(cell and _PATH_HEADER.fullmatch(cell.casefold()))


# The header


def _header(
    rows: list[Row], place: int, matcher: Matcher, source: LabelSource
) -> tuple[int | None, dict[int, str], list[Row]]:
    """Its line, the titles of the other columns, and the rows below it."""
    paths = [cell_at(cells, place) for _, cells in rows]
    first = next((n for n, cell in enumerate(paths) if matcher.find(cell) and not _is_path_header(cell)), len(rows))
    above = [n for n in range(first) if sum(map(bool, rows[n][1])) > 1 and not looks_like_a_file(paths[n])]
    if first == len(rows) == 1:
        above = [0]
    titled = [n for n in above if _is_path_header(paths[n]) or group_columns([column_name(paths[n])])]
    candidates = titled or _unlike_labels(above, rows, place, matcher)
    if not candidates:
        return None, _made_up_titles(rows[first:], place), rows
    number = candidates[-1]
    header_line, header = rows[number]
    titles = {column: cell for column, cell in enumerate(header) if cell and column != place}
    for name, count in Counter(map(column_name, titles.values())).items():
        if count > 1 and not name.startswith("p_"):  # predictions have p_A and p_a for two letters
            raise InputError(f"{source} has {count} columns named '{name}'. Rename all but one.")
    below = [row for row in rows[number + 1 :] if row[1] != header]
    for line, cells in below:
        if any(cells[len(header) :]):
            raise InputError(
                f"In {source}, line {line} has more cells than the header. Quote the one with a delimiter."
            )
    return header_line, titles, below


def _unlike_labels(above: list[int], rows: list[Row], place: int, matcher: Matcher) -> list[int]:
    """A table may begin with the rows of images that lie elsewhere. Those are written as the rows that name one are."""
    named = [cells for _, cells in rows if matcher.find(cell_at(cells, place))] if above else []
    forms = {(column, _form(cell)) for cells in named for column, cell in enumerate(cells)}

    def is_alike(cells: list[str]) -> bool:
        alike = {column: (column, _form(cell)) in forms for column, cell in enumerate(cells) if cell}
        return alike.pop(place, False) or all(alike.values())

    return [n for n in above if not is_alike(rows[n][1])]


def _form(cell: str) -> str:
    """The same for 0.5 and 12, and for case_2_L1 and case_31_R2. A cell without a digit is its own."""
    numberless, numbers = re.subn(r"[0-9]+([.,][0-9]+)*", "0", cell)
    return re.sub(r"[^\W\d_]+", "a", numberless) if numbers else cell


def _made_up_titles(rows: list[Row], paths: int) -> dict[int, str]:
    """The first column that is used is the label, unless all are 0/1 marks."""
    used = sorted({place for _, cells in rows for place, cell in enumerate(cells) if cell} - {paths})
    titles = {place: f"column {place + 1}" for place in used}
    marks = len(used) > 2 and all(cell_at(cells, place) in ("0", "1") for _, cells in rows for place in used)
    if used and not marks:
        titles[used[0]] = "label"
    return titles


def _require_closed_quotes(rows: list[Row], matcher: Matcher, source: LabelSource) -> None:
    for line, cells in rows:
        broken = (cell for cell in cells if ("\n" in cell or "\r" in cell) and not matcher.find(cell))
        later_lines = (text for cell in broken for text in cell.splitlines()[1:])
        if any(looks_like_a_file(word) for text in later_lines for word in re.split(r"[,;|\t]", text)):
            raise InputError(f"In {source}, a quote before line {line} takes in the rows after it. Close or remove it.")


# Paths that start above DATA


def _foreign_folders(
    cells_above: Mapping[Folders, str],
    matcher: Matcher,
    ids: Sequence[str],
    source: LabelSource,
    catalog: Catalog,
    folder: str,
) -> Collection[Folders]:
    """Those whose files only share their names with the images. `cells_above` has one cell for each folder."""
    data = Path(catalog.name, folder).absolute()
    last_names = {folders[-1].casefold() for folders in cells_above}
    foreign = set()
    if len(last_names) > 1:
        foreign = {folders for folders in cells_above if folders[-1].casefold() != data.name.casefold()}
        if len(foreign) == len(cells_above):
            raise InputError(
                f"{source} names files in several folders ({listing(sorted(last_names))}), and {catalog.name} could "
                "be any of them. Give the folder that holds them all."
            )
    if catalog.choices.paths:
        return foreign
    for folders, cell in cells_above.items():
        if _are_siblings(folders, data.parts) or _is_another_file(cell, data / ids[matcher.find(cell)[0]], source):
            foreign.add(folders)
    if foreign and len(foreign) == len(cells_above):
        cell = next(iter(cells_above.values()))
        image = Path(catalog.name, folder, ids[matcher.find(cell)[0]])
        raise InputError(
            f"{source} is about another folder: it labels {cell}, and only the name is that of {image}. "
            "Give that folder, or this one's table. If they are the same images, give --read paths=loose."
        )
    return foreign


def _are_siblings(named: Folders, own: Folders) -> bool:
    """Where the two paths part, they name two splits, or two numbers as in batch1 and batch2."""
    for first, second in zip(reversed(named), reversed(own), strict=False):
        if first.casefold() == second.casefold():
            continue
        splits = {split_in(first), split_in(second)}
        if len(splits - {None}) == 2:
            return telling_words(first) == telling_words(second)
        numbers = [re.findall(r"\d+", name) for name in (first, second)]
        return words(first) == words(second) and all(numbers) and numbers[0] != numbers[1]
    return False


def _is_another_file(cell: str, image: Path, source: LabelSource) -> bool:
    """The file that the cell names is there, seen from the table, and is no copy of the image."""
    with suppress(OSError, ValueError):
        if isinstance(source, Path) and (source.parent / cell).is_file():
            return not filecmp.cmp(source.parent / cell, image, shallow=False)
    return False
