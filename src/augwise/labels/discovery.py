"""The labels that lie in DATA itself: which of its files are read without a flag, and which are only named."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from augwise.data.catalog import Catalog, Table
from augwise.data.names import split_in
from augwise.errors import InputError, listing
from augwise.labels.annotation_files import CLASS_LISTS, AnnotationFiles
from augwise.labels.columns import LABEL_HEADERS
from augwise.labels.groups import may_name_groups
from augwise.labels.merging import MergedTables
from augwise.labels.sheet import read_sheet

# Hugging Face and Roboflow put tables of these names beside the images.
_CONVENTIONAL = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")
_CAPTIONS = ("text", "caption", "prompt")
# Any other text file is a README or a licence.
_LIST_OF_LABELS = re.compile(r"label|annot|class|truth|train|test|val", re.IGNORECASE)
# More files than this are not one for each split.
_MOST_FILES = 20

Scopes = dict[Table, list[int]]  # the images that each table may name


def with_own_labels(catalog: Catalog) -> Catalog:
    """Read the files in DATA that are plainly its labels, and name the others."""
    if not (catalog.tables or catalog.annotations):
        return catalog
    classes = catalog.columns.get("label", [])
    by_folders = len(set(filter(None, classes))) > 1
    conventional = _conventional(catalog)
    scopes = {table: _scope(catalog, table.folder) for table in conventional}
    if not scopes and not by_folders:
        scopes = _one_for_each_split(catalog)

    merged = MergedTables(catalog)
    read, refused = [], []
    for table, scope in scopes.items():
        try:
            _add(merged, table, scope)
            read.append(_path(table))
        except InputError as error:
            if catalog.strict and conventional and not by_folders:
                raise
            refused.append(_path(table))
            merged.notices.append(f"{_path(table)} is not read. {error}")
    files = AnnotationFiles("the annotation files", catalog.annotations, catalog.ids)
    if not (read or by_folders or catalog.first_rules):
        read = _add_exports(merged, files.image_of, refused) or _add_file_for_each_image(merged, files, refused)
    unread = _unread_notices(catalog, files.image_of, {*read, *refused})
    if not read:
        return catalog.with_notices(*merged.notices, *unread)

    columns = merged.columns
    label = next((columns[name] for name in LABEL_HEADERS if any(columns.get(name, ()))), None)
    if by_folders and (label is None or _agree(label, classes)):
        return replace(
            catalog,
            lookup=lambda name: columns.get(name) or catalog.lookup(name),
            further_columns=(*merged.titles.values(), *catalog.further_columns),
        ).with_notices(*unread)
    merged.columns = {name: values for name, values in columns.items() if name not in _CAPTIONS}
    merged.notices.append(f"The labels are read from {listing(read, 3)}. To ignore them, give --labels none.")
    return replace(merged.catalog(), layout=f"{catalog.layout}; labels in {listing(read, 3)}").with_notices(*unread)


def with_own_groups(catalog: Catalog) -> Catalog:
    """Where the labels come from elsewhere, the metadata in DATA may still say whose each image is."""
    merged = MergedTables(catalog)
    for table in () if catalog.first_rules else _conventional(catalog):
        with suppress(InputError):  # nobody has asked for this file
            _add(merged, table, _scope(catalog, table.folder))
    ids = {name: values for name, values in merged.columns.items() if may_name_groups(name)}
    return replace(
        catalog,
        lookup=lambda name: ids.get(name) or catalog.lookup(name),
        further_columns=(*(merged.titles[name] for name in ids), *catalog.further_columns),
    )


def _conventional(catalog: Catalog) -> list[Table]:
    return [table for table in catalog.tables if table.file.name.lower() in _CONVENTIONAL]


def _path(table: Table) -> str:
    return table.folder + table.file.name


def _add(merged: MergedTables, table: Table, scope: list[int]) -> None:
    merged.add(read_sheet(table.file, merged.source, scope, table.folder))


def _scope(catalog: Catalog, folder: str, split: str | None = None) -> list[int]:
    pairs = enumerate(zip(catalog.ids, catalog.splits, strict=True))
    return [index for index, (path, own) in pairs if path.startswith(folder) and split in (None, own)]


def _one_for_each_split(catalog: Catalog) -> Scopes:
    """Tables in the splits' folders, or named after them, provided that training has one and no split has two."""
    if len(set(catalog.splits)) < 2 or len(catalog.tables) > _MOST_FILES:
        return {}
    scopes = {}
    split_of = {}
    for table in catalog.tables:
        scopes[table] = _scope(catalog, table.folder, split_in(PurePosixPath(table.file.name).stem))
        splits = {catalog.splits[index] for index in scopes[table]}
        if len(splits) == 1:
            split_of[table] = splits.pop()
    counts = Counter(split_of.values())
    return {table: scopes[table] for table, split in split_of.items() if counts[split] == 1 == counts["train"]}


def _add_exports(merged: MergedTables, paired: Collection[str], refused: list[str]) -> list[str]:
    """Those of COCO, CVAT and the like, each with the labels of many images. Returns the paths that were read."""
    catalog = merged.source
    paths = [path for path in catalog.annotations if path not in paired and path.lower().endswith((".json", ".xml"))]
    read = []
    for path in paths if len(paths) <= _MOST_FILES else ():
        scope, folder = _images_near(catalog, PurePosixPath(path))
        try:
            sheet = read_sheet(catalog.annotations[path], catalog, scope, folder)
        except InputError:
            continue  # it is named among the files that are not read
        if sheet.reading.kind == "annotations":
            try:
                merged.add(sheet)
                read.append(path)
            except InputError as error:
                refused.append(path)
                merged.notices.append(f"{path} is not read. {error}")
    return read


def _images_near(catalog: Catalog, path: PurePosixPath) -> tuple[list[int], str]:
    """Those below the nearest folder that has any, and that folder. instances_val.json is of one split."""
    for parent in path.parents:
        folder = "".join(part + "/" for part in parent.parts)
        scope = _scope(catalog, folder, split_in(path.stem)) or _scope(catalog, folder)
        if scope:
            return scope, folder
    return [], ""


def _add_file_for_each_image(merged: MergedTables, files: AnnotationFiles, refused: list[str]) -> list[str]:
    try:
        if not files.paths:
            return []
        merged.add(read_sheet(files, merged.source))
    except InputError as error:
        refused += files.image_of
        merged.notices.append(f"The annotation files are not read. {error}")
        return []
    return files.paths + [path for path in files.files if path.lower().endswith(CLASS_LISTS)]


def _unread_notices(catalog: Catalog, paired: Collection[str], mentioned: set[str]) -> list[str]:
    paths = [*map(_path, catalog.tables), *_may_hold_labels(catalog.annotations, paired)]
    unread = [path for path in paths if path not in mentioned]
    if not unread:
        return []
    return [f"Not read: {listing(unread, 3)}. If the labels are there, give the file, or their folder, with --labels."]


def _may_hold_labels(paths: Iterable[str], paired: Collection[str]) -> list[str]:
    def is_a_list(path: str) -> bool:
        return path.lower().endswith(".txt") and bool(_LIST_OF_LABELS.search(PurePosixPath(path).stem))

    return [path for path in paths if path in paired or path.lower().endswith((".json", ".xml")) or is_a_list(path)]


def _agree(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """They divide the images alike, whatever they call the classes."""
    pairs = {pair for pair in zip(first, second, strict=True) if pair[0]}
    return len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
