"""A file of labels as rows of cells: text, a workbook, Parquet, JSON or XML."""

from __future__ import annotations

import io
import json
import unicodedata
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from pathlib import Path
from types import ModuleType
from typing import Any, Literal
from xml.etree import ElementTree

from augwise.data.catalog import File
from augwise.errors import InputError, import_extra
from augwise.labels.annotation_files import ANNOTATION_SUFFIXES, YAML_SUFFIXES, annotations_at
from augwise.labels.annotations import (
    DOCUMENT_ERRORS,
    Annotations,
    has_keys,
    is_studio_export,
    is_studio_task,
    marks_in_json,
    marks_in_xml,
    studio_records,
    without_bookkeeping,
)
from augwise.labels.findings import findings_cell
from augwise.labels.text import DELIMITERS, Row, as_text, content_of, delimited, require_bounded, space_separated
from augwise.progress import Notice

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
LABEL_SUFFIXES = TABLE_SUFFIXES + ANNOTATION_SUFFIXES
_JSON_LINES = (".jsonl", ".ndjson")
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, and the older .xls

LabelSource = File | Annotations


@dataclass(frozen=True)
class Reading:
    """One way to take a file for a table."""

    rows: list[Row]
    kind: Literal["table", "label_studio", "annotations"] = "table"
    # Of delimited text, which can be edited.
    text: str = ""
    delimiter: str | None = None
    # Of annotations: what else they say of the image in each line. It is no label, unless an option names it.
    fields: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    background: bool = False  # an image without a mark is known to show nothing
    notices: Sequence[Notice] = ()


def readings(source: LabelSource, root: Path, ids: Sequence[str]) -> Iterator[Reading]:
    """Such as each sheet of a workbook, or a text under each delimiter that it holds. Empty rows are left out."""
    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() in YAML_SUFFIXES):
        source = annotations_at(source, root, ids)
    if isinstance(source, Annotations):
        yield _annotations_reading(source)
        return
    for reading in _readings_of(content_of(source), str(source)):
        rows = [row for row in reading.rows if any(row[1])]
        if is_studio_export(rows):
            yield Reading(without_bookkeeping(rows), "label_studio")
        else:
            yield replace(reading, rows=rows)


def _readings_of(content: bytes, name: str) -> Iterator[Reading]:
    if content.startswith(_WORKBOOK_STARTS):
        yield from map(Reading, _sheets(content, name))
    elif content.startswith(b"PAR1"):
        yield Reading(_rows_of(_parquet_records(content, name)))
    elif name.lower().endswith((".json", *_JSON_LINES)):
        yield _json_reading(as_text(content, name), name)
    elif name.lower().endswith(".xml"):
        yield _xml_reading(content, name)
    else:
        text = as_text(content, name)
        delimiters = [delimiter for delimiter in DELIMITERS if delimiter in text]
        for delimiter in delimiters:
            yield Reading(delimited(text, delimiter, name), text=text, delimiter=delimiter)
        if not name.lower().endswith((".csv", ".tsv")) or delimiters in ([], ["|"]):
            yield Reading(space_separated(text))


def as_cell(value: Any) -> str:
    """A list is of findings. What is nested deeper, such as a box, is no label."""
    if isinstance(value, Mapping):
        value = value.get("choices")
    if isinstance(value, datetime) and value.time() == time():  # as a workbook keeps the name 2024-03-01
        value = value.date()
    if isinstance(value, list):
        return findings_cell(map(str, value)) if all(isinstance(item, str | int) for item in value) else ""
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


def _sheets(content: bytes, name: str) -> list[list[Row]]:
    refusal = InputError(f"{name} is a workbook that is damaged, or not .xlsx. Save its sheet as CSV, and give that.")
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        raise refusal
    openpyxl = import_extra("openpyxl", "xlsx", "Reading a workbook")
    try:
        require_bounded(sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist()), name)
        with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
            return [
                [(line, list(map(as_cell, row))) for line, row in enumerate(sheet.values, 1)]
                for sheet in book.worksheets
            ]
    except InputError:
        raise
    except Exception:  # openpyxl raises all kinds of error on damaged files
        raise refusal from None


def import_parquet() -> ModuleType:
    return import_extra("pyarrow.parquet", "parquet", "Reading Parquet files")


def _parquet_records(content: bytes, name: str) -> list[Mapping[str, Any]]:
    parquet = import_parquet()
    try:
        return parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {str(error).rstrip('.')}. Copy or download it again.") from None


def _json_reading(text: str, name: str) -> Reading:
    """From a tool's annotations, an object for each image, or one object from paths to labels."""
    try:
        if name.lower().endswith(_JSON_LINES):
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
        else:
            document = json.loads(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}. Export it again.") from None
    try:
        marked = marks_in_json(document)
        if marked is not None:
            return _annotations_reading(Annotations(name, marked))
        return Reading(_rows_of(list(_json_records(document))))
    except DOCUMENT_ERRORS as error:
        raise InputError(
            f"{name} looks like the export of an annotation tool, but a part is missing or damaged ({error}). "
            "Export it again, or as CSV."
        ) from None


def _json_records(document: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(document, dict):
        for path, label in document.items():
            yield {"path": path} | (label if isinstance(label, dict) else {"label": label})
        return
    for value in document if isinstance(document, list) else ():
        if is_studio_task(value):
            yield from studio_records(value)
        elif has_keys(value, "annotation_id", "annotator"):
            yield {key: json.dumps(each) if isinstance(each, dict | list) else each for key, each in value.items()}
        elif isinstance(value, dict):
            yield value


def _xml_reading(content: bytes, name: str) -> Reading:
    try:
        marked = marks_in_xml(ElementTree.fromstring(content))
    except DOCUMENT_ERRORS as error:
        raise InputError(f"Cannot read {name}: {error}. Export it again.") from None
    if marked is None:
        raise InputError(
            f"{name} is not in the format 'CVAT for images'. Export that, or for Pascal VOC give the folder."
        )
    return _annotations_reading(Annotations(name, marked))


def _annotations_reading(found: Annotations) -> Reading:
    kind, notices = found.chosen_kind()
    rows = [(0, ["path", "label", "split"] if found.splits else ["path", "label"])]
    fields = {}
    for line, (path, marks) in enumerate(found.images.items(), 1):
        both = {"tags": marks.tags, "shapes": marks.shapes}
        rows.append((line, [str(path), as_cell(both[kind]), found.splits.get(path, "")]))
        fields[line] = {**marks.fields, **both} if notices else marks.fields
    return Reading(rows, "annotations", fields=fields, background=found.background, notices=notices)


def _rows_of(records: Sequence[Mapping[str, Any]]) -> list[Row]:
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = [(line, [as_cell(record.get(key)) for key in header]) for line, record in enumerate(records, 1)]
    return [(0, header), *rows]
