"""From a source's catalogue to its labels: which files are read, with a flag or without, and then what they mean."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from augwise.data.catalog import Catalog
from augwise.data.names import split_in
from augwise.errors import InputError, listing
from augwise.labels.annotation_files import ANNOTATION_SUFFIXES, annotations_among, paired_with_images
from augwise.labels.columns import LABEL_HEADERS, column_of_numbers, with_chosen_columns, with_indicators_joined
from augwise.labels.findings import with_findings
from augwise.labels.formats import TABLE_SUFFIXES
from augwise.labels.groups import group_columns
from augwise.labels.merging import MergedTables, read_sheets, with_labels_from
from augwise.labels.numbers import Asked, with_scale
from augwise.labels.sheet import read_sheet
from augwise.labels.spelling import with_spellings_joined, without_untagged
from augwise.progress import Notice

# Hugging Face and Roboflow put tables of these names beside the images.
_CONVENTIONAL = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "_classes.csv")
_CAPTIONS = ("text", "caption", "prompt")
# Any other text file is a README or a licence.
_MAY_HOLD_LABELS = re.compile(r"((label|annot|class|truth|train|test|val)[^/]*\.txt|\.json|\.xml)$", re.IGNORECASE)
# More files than this are not one for each split.
_MOST_FILES = 20


def with_labels(source: Catalog, tables: Sequence[str]) -> Catalog:
    """From the files of --labels, or else from those in DATA."""
    if not tables:
        return _with_own_labels(source)
    source = _with_own_groups(source)
    if [table.lower() for table in tables] == ["none"]:
        return replace(source, columns={})
    return with_labels_from(source, read_sheets([Path(table).expanduser() for table in tables], source))


def with_target(
    catalog: Catalog, source: Catalog, target: str | None, group: str | None, task: Asked | None = None
) -> Catalog:
    """Settle what the columns are, which `catalog` has from `with_labels`. Without a `task`, a value is a class."""
    if not (task and task.is_ordered):
        catalog = with_indicators_joined(catalog, target, group)
    catalog = with_chosen_columns(catalog, source, target or column_of_numbers(catalog, group, task), group)
    catalog = with_scale(without_untagged(catalog), task)
    catalog = catalog if catalog.scale else with_findings(catalog)
    return with_spellings_joined(catalog)


def _with_own_labels(catalog: Catalog) -> Catalog:
    """Read the files in DATA that are plainly its labels, and name the others."""
    if not catalog.metadata.files:
        return catalog
    classes = catalog.columns.get("label", [])
    by_folders = len(set(filter(None, classes))) > 1 and "images" not in classes
    found = _OwnFiles(catalog)
    if conventional := found.conventional():
        found.add_tables(conventional, strict=catalog.strict and not by_folders)
    elif not by_folders:
        found.add_tables(found.one_for_each_split())
    if not (found.read or by_folders):
        found.add_exports()
    if not (found.read or by_folders):
        found.add_file_for_each_image()
    merged = found.merged
    if not found.read:
        return catalog.with_notices(*merged.notices, *found.unread_notices())

    columns = merged.columns
    label = next((columns[name] for name in LABEL_HEADERS if any(columns.get(name, ()))), None)
    if by_folders and (label is None or _agree(label, classes)):
        metadata = catalog.metadata.with_lookup(columns.get, merged.headers.values())
        return replace(catalog, metadata=metadata).with_notices(*found.unread_notices())
    merged.columns = {name: values for name, values in columns.items() if name not in _CAPTIONS}
    read = listing(found.read, 3)
    notice = Notice("labels-found", f"The labels are read from {read}. To ignore them, give --labels none.")
    labelled = replace(merged.catalog(), layout=f"{catalog.layout}; labels in {read}")
    return labelled.with_notices(notice, *found.unread_notices())


def _with_own_groups(catalog: Catalog) -> Catalog:
    """Where the labels come from elsewhere, the metadata in DATA may still say whose each image is."""
    found = _OwnFiles(catalog)
    found.add_tables(found.conventional())
    ids = {name: found.merged.columns[name] for name in group_columns(found.merged.columns)}
    return replace(catalog, metadata=catalog.metadata.with_lookup(ids.get, map(found.merged.headers.__getitem__, ids)))


def _agree(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """They divide the images alike, whatever they call the classes."""
    pairs = {pair for pair in zip(first, second, strict=True) if pair[0]}
    return len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})


class _OwnFiles:
    """Those in DATA, by their paths. Nobody has asked for them, so one that is refused only gets a notice."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.files = catalog.metadata.files
        self.tables = [path for path in self.files if path.lower().endswith(TABLE_SUFFIXES)]
        self.others = {path: file for path, file in self.files.items() if path.lower().endswith(ANNOTATION_SUFFIXES)}
        self.merged = MergedTables(catalog)
        self.read: list[str] = []
        self.refused: list[str] = []

    @cached_property
    def paired(self) -> Collection[str]:
        """Those that are named after an image."""
        return paired_with_images(self.others, self.catalog.ids)

    def conventional(self) -> dict[str, list[int]]:
        """The tables, with the images that each may name."""
        paths = (path for path in self.tables if posixpath.basename(path).lower() in _CONVENTIONAL)
        return {path: self._scope(_folder_of(path)) for path in paths}

    def one_for_each_split(self) -> dict[str, list[int]]:
        """Tables in the splits' folders, or named after them, provided that training has one and no split has two."""
        if len(set(self.catalog.splits)) < 2 or len(self.tables) > _MOST_FILES:
            return {}
        scopes = {path: self._scope(_folder_of(path), split_in(PurePosixPath(path).stem)) for path in self.tables}
        splits = {path: {self.catalog.splits[index] for index in scope} for path, scope in scopes.items()}
        split_of = {path: own.pop() for path, own in splits.items() if len(own) == 1}
        counts = Counter(split_of.values())
        return {path: scopes[path] for path, split in split_of.items() if counts[split] == 1 == counts["train"]}

    def add_tables(self, scopes: Mapping[str, list[int]], strict: bool = False) -> None:
        for path, scope in scopes.items():
            try:
                self.merged.add(read_sheet(self.files[path], self.catalog, scope, _folder_of(path)))
                self.read.append(path)
            except InputError as error:
                if strict:
                    raise
                self._refuse([path], f"{path} is not read. {error}")

    def add_exports(self) -> None:
        """Those of COCO, CVAT and the like, each with the labels of many images."""
        paths = [path for path in self.others if path not in self.paired and path.lower().endswith((".json", ".xml"))]
        sheets = {}
        for path in paths if len(paths) <= _MOST_FILES else ():
            with suppress(InputError):  # it is named among the files that are not read
                sheets[path] = read_sheet(self.files[path], self.catalog, *self._images_near(PurePosixPath(path)))
        for path, sheet in sheets.items():
            if sheet.reading.kind == "annotations":
                try:
                    self.merged.add(sheet)
                    self.read.append(path)
                except InputError as error:
                    self._refuse([path], f"{path} is not read. {error}")

    def add_file_for_each_image(self) -> None:
        try:
            found = annotations_among(self.others, self.catalog.ids)
            if found.images:
                self.merged.add(read_sheet(found, self.catalog))
                self.read += found.files
        except InputError as error:
            self._refuse(self.paired, f"The annotation files are not read. {error}")

    def unread_notices(self) -> list[Notice]:
        mentioned = {*self.read, *self.refused}
        paths = self.tables + [path for path in self.others if path in self.paired or _MAY_HOLD_LABELS.search(path)]
        unread = [path for path in paths if path not in mentioned]
        remedy = "If the labels are there, give the file, or their folder, with --labels."
        return [Notice("unread-labels", f"Not read: {listing(unread, 3)}. {remedy}")] if unread else []

    def _refuse(self, paths: Collection[str], text: str) -> None:
        self.refused += paths
        self.merged.notices.append(Notice("refused-labels", text))

    def _scope(self, folder: str, split: str | None = None) -> list[int]:
        pairs = enumerate(zip(self.catalog.ids, self.catalog.splits, strict=True))
        return [index for index, (path, own) in pairs if path.startswith(folder) and split in (None, own)]

    def _images_near(self, path: PurePosixPath) -> tuple[list[int], str]:
        """Those below the nearest folder that has any, and that folder. instances_val.json is of one split."""
        for parent in path.parents:
            folder = "".join(part + "/" for part in parent.parts)
            if scope := self._scope(folder, split_in(path.stem)) or self._scope(folder):
                return scope, folder
        return [], ""


def _folder_of(path: str) -> str:
    """The start of the paths of the images beside and below it."""
    return path.removesuffix(posixpath.basename(path))
