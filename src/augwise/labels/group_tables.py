"""A table with one row for each patient or slide: which grouping of the images it names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from augwise.data.catalog import Catalog
from augwise.data.parts import PATH_GROUPINGS
from augwise.errors import InputError
from augwise.labels.chosen_by import CHOSEN_BY
from augwise.labels.columns import column_name
from augwise.labels.groups import group_columns
from augwise.labels.sheet import Sheet, cell_at, read_sheet
from augwise.labels.text import looks_like_a_file

_HEADER_BYTES = 100
Groups = Sequence[str | None]  # [image]


def groups_in_paths(catalog: Catalog, grouping: str) -> list[str | None] | None:
    """`folder` is the one that a file lies in, and `folder2` the next above. `prefix` is its name's first word, and
    `prefix2` the first two. None if no file has such a group.
    """
    if grouping not in PATH_GROUPINGS:
        return None
    depth = int(grouping[-1]) if grouping[-1].isdigit() else 1
    parts = catalog.parts or [None] * len(catalog.ids)
    paths = [(part.parent.name if part else path).split("/") for part, path in zip(parts, catalog.ids, strict=True)]
    groups: list[str | None]
    if grouping.startswith("prefix"):
        start = re.compile(rf"(?:[^_\- ]+[_\- ]+){{{depth - 1}}}[^_\- ]+(?=[_\- ])")
        groups = [found[0] if (found := start.match(path[-1])) else None for path in paths]
    else:
        folders = {tuple(path[:-depth]) for path in paths} - {()}
        named_apart = len({folder[-1] for folder in folders}) == len(folders)
        groups = ["/".join(path[:-depth][-1:] if named_apart else path[:-depth]) or None for path in paths]
    return groups if any(groups) else None


def read_any_sheets(paths: Sequence[Path], catalog: Catalog) -> list[Sheet]:
    """Each may name images or groups. The groups may come from a column of another of the tables."""
    read: list[Sheet | InputError] = []
    for path in paths:
        if path.is_file() and _holds_answers(path):
            raise InputError(
                f"{path} holds answers for groups, which are no labels. "
                "Copy the columns group and label of the rows that you have checked into a table of their own."
            )
        try:
            read.append(read_sheet(path, catalog))
        except InputError as error:
            read.append(error)
    of_images = [each for each in read if isinstance(each, Sheet) and not _may_name_groups(each, catalog)]
    sheets = []
    for path, found in zip(paths, read, strict=True):
        if not any(found is sheet for sheet in of_images):
            matched = sum(image is not None for image in found.images) if isinstance(found, Sheet) else 0
            if (of_groups := _sheet_of_groups(path, catalog, of_images)) and len(of_groups.members) >= matched:
                found = of_groups
        if isinstance(found, InputError):
            raise found
        sheets.append(found)
    return sheets


def _holds_answers(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return re.match(rb"\W*group\W+label\W+images\W+telling", file.read(_HEADER_BYTES)) is not None
    return False


def _may_name_groups(sheet: Sheet, catalog: Catalog) -> bool:
    """Patient 7 would pass for the image 0007.png. augwise's own tables name an image by its whole path."""
    if CHOSEN_BY in sheet.places:
        rows = zip(sheet.rows, sheet.images, strict=True)
        return all(image is None or cell_at(cells, sheet.paths) != catalog.ids[image] for (_, cells), image in rows)
    return bool(group_columns([_key_title(sheet)]))


def _key_title(sheet: Sheet) -> str:
    header = next((cells for line, cells in sheet.reading.rows if line == sheet.header_line), [])
    return column_name(cell_at(header, sheet.paths))


def _sheet_of_groups(path: Path, catalog: Catalog, others: Sequence[Sheet]) -> Sheet | None:
    """Under the grouping of which it names the most groups."""
    found = []
    for grouping, groups, needs_title in _groupings(catalog, others):
        members = defaultdict(list)
        for image, group in enumerate(groups):
            if group:
                members[group].append(image)
        if not 1 < len(members) <= sum(map(len, members.values())) / 2:
            continue
        splits = [catalog.splits[own[0]] for own in members.values()]
        with suppress(InputError):
            sheet = read_sheet(path, replace(catalog, ids=list(members), splits=splits, parts=None))
            if _has_a_row_for_each(sheet) and (
                not needs_title or CHOSEN_BY in sheet.places or _key_title(sheet) == grouping
            ):
                found.append(replace(sheet.of_wholes(0, list(members.values())), grouping=grouping))
    return max(found, key=lambda sheet: len(sheet.members), default=None)


def _has_a_row_for_each(sheet: Sheet) -> bool:
    """The table of another folder's files may well have a column of classes that are this one's folders."""
    named = [group for group in sheet.images if group is not None]
    of_files = any(looks_like_a_file(cell) for _, cells in sheet.rows for cell in cells)
    return sheet.reading.kind == "table" and not of_files and 2 * len(set(named)) > len(named)


def _groupings(catalog: Catalog, others: Sequence[Sheet]) -> Iterator[tuple[str, Groups, bool]]:
    """Each one's name and groups, and whether only a column of the same title may stand for it."""
    for sheet in others:
        for name in sheet.places:
            cells = {image: sheet.cell(rows[0][1], name) for image, rows in sheet.rows_by_image().items()}
            yield name, [cells.get(image) for image in range(len(catalog.ids))], not group_columns([name])
    for name in (*group_columns(map(column_name, catalog.metadata.titles)), "seriesinstanceuid", *PATH_GROUPINGS):
        yield name, catalog.metadata.lookup(name) or (), False
