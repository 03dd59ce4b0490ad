"""`--read rules=0.1`: DATA as augwise 0.1 read it, since its runs must find the labels and splits that they had.

These are today's steps, less the later ones: scenes, annotations in DATA, spellings, and groups that nobody named.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from augwise.data.catalog import Catalog
from augwise.data.decode import STACK_SUFFIXES
from augwise.data.decode.slides import SLIDE_SUFFIXES
from augwise.data.imageset import Skipped
from augwise.data.names import split_in
from augwise.errors import InputError
from augwise.labels import predictions
from augwise.labels.columns import LABEL_HEADERS, column_name, with_indicators_joined, with_named_columns
from augwise.labels.findings import with_findings
from augwise.labels.formats import TABLE_SUFFIXES
from augwise.labels.merging import with_labels_from
from augwise.labels.reading import with_labels
from augwise.labels.sheet import Sheet, read_sheet

FIRST_CHOICES = {"paths": "loose", "bands": "separate", "scale": "ignore"}


def as_first_release(source: Catalog, tables: Sequence[str], target: str | None, group: str | None) -> Catalog:
    source = _first_layout(source)
    if [table.lower() for table in tables] in ([], ["none"]):
        catalog = with_labels(source, tables)
    else:
        catalog = with_labels_from(source, [_first_sheet(Path(table).expanduser(), source) for table in tables])
    # `label` did not yet come before `category`.
    names = sorted(catalog.metadata.headers or catalog.columns, key=lambda name: name not in LABEL_HEADERS)
    catalog = replace(catalog, columns={name: catalog.columns[name] for name in names if name in catalog.columns})
    catalog = with_indicators_joined(catalog, target, group)
    group = None if column_name(group or "none") == "none" else group
    return with_findings(with_named_columns(catalog, source, target, group))


def _first_layout(source: Catalog) -> Catalog:
    """Slides, volumes and images beside the split folders were left out, and MVTec's products were the classes."""
    outside = {
        path
        for path, split in zip(source.ids, source.splits, strict=True)
        if split == "unlabeled" and "unlabeled" not in map(split_in, path.split("/")[:-1])
    }
    unread = outside | {path for path in source.ids if path.lower().endswith(SLIDE_SUFFIXES + STACK_SUFFIXES)}
    if len(unread) == len(source.ids):
        raise InputError(f"{source.name} holds no images that augwise 0.1 read. Leave out --read rules=0.1.")
    if unread:
        source = source.subset([index for index, path in enumerate(source.ids) if path not in unread], labelled=True)
    tables = {path: file for path, file in source.metadata.files.items() if path.lower().endswith(TABLE_SUFFIXES)}
    by_products = "product" in source.columns and not source.tabular
    return replace(
        source,
        columns={"label": source.columns["product"]} if by_products else source.columns,
        metadata=replace(source.metadata, files=tables),
        notices=[notice for notice in source.notices if notice.code != "outside-splits"],
        left_out=source.left_out + [Skipped(path, "it is in no split folder") for path in sorted(outside)],
    )


def _first_sheet(path: Path, source: Catalog) -> Sheet:
    """Corrections of predictions were not read, and the findings of Label Studio's annotators were added up."""
    sheet = read_sheet(path, source)
    if sheet.reading.kind == "label_studio" and source.choices.task == "multilabel":
        return replace(sheet, reading=replace(sheet.reading, kind="table"))
    return predictions.as_labels(sheet, set()) if predictions.holds_predictions(sheet) else sheet
