"""A file of labels as rows of cells: text, a workbook, Parquet or JSON, and Label Studio's exports among them."""

from __future__ import annotations

import io
import json
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from types import ModuleType
from typing import Any

from augwise.data.catalog import File
from augwise.data.labels.csv import Row, as_text, delimited, space_separated
from augwise.data.labels.findings import findings_cell
from augwise.errors import InputError, import_extra

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
_MOST_BYTES = 1 << 30
_LABEL_STUDIO_OWN = {"id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement"}


def readings(file: File) -> Iterator[list[Row]]:
    """Each way in which the file may hold a table, such as each sheet of a workbook. Empty rows are left out."""
    for rows in _raw_readings(_content(file), str(file)):
        yield _without_label_studio_columns([row for row in rows if any(row[1])])


def _content(file: File) -> bytes:
    try:
        with file.open("rb") as stream:
            if stream.seekable():
                _require_bounded(stream.seek(0, io.SEEK_END), str(file))
                stream.seek(0)
            return stream.read()
    except OSError as error:
        raise InputError(f"Cannot read the labels in {file}: {error.strerror}. Give a CSV file, or none.") from None


def _require_bounded(size: int, name: str) -> None:
    if size > _MOST_BYTES:
        raise InputError(f"{name} is over 1 GB, too large for a table of labels. Leave out what is no label.")


def _raw_readings(content: bytes, name: str) -> Iterator[list[Row]]:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        yield from _sheets(content, name)
    elif content.startswith(b"PAR1"):
        yield _rows_of(_parquet_records(content, name))
    elif name.lower().endswith((".json", ".jsonl", ".ndjson")):
        yield _rows_of(_json_records(as_text(content, name), name))
    else:
        yield from delimited(text := as_text(content, name), name)
        if not name.lower().endswith((".csv", ".tsv")) or not any(mark in text for mark in ",;\t"):
            yield space_separated(text)


def as_cell(value: Any) -> str:
    """A list is of findings. What is nested deeper, such as a box, is no label."""
    if isinstance(value, Mapping):
        value = value.get("choices")
    if isinstance(value, list):
        return findings_cell(map(str, value)) if all(isinstance(item, str | int) for item in value) else ""
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


def _sheets(content: bytes, name: str) -> list[list[Row]]:
    refusal = InputError(f"{name} is a workbook that is damaged, or not .xlsx. Save its sheet as CSV, and give that.")
    if not zipfile.is_zipfile(stream := io.BytesIO(content)):
        raise refusal
    openpyxl = import_extra("openpyxl", "xlsx", "Reading a workbook")
    try:
        _require_bounded(sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist()), name)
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


def _json_records(text: str, name: str) -> list[Mapping[str, Any]]:
    """From one object on each line, a list of objects, or one object from paths to labels."""
    try:
        documents = text.split("\n") if name.lower().endswith((".jsonl", ".ndjson")) else [text]
        values = [json.loads(document) for document in documents if document.strip()]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}. Export it again.") from None
    if len(documents) == 1 and values and isinstance(values[0], list):
        values = values[0]
    elif name.lower().endswith(".json") and values and isinstance(values[0], dict):
        values = [
            {"path": path} | (label if isinstance(label, dict) else {"label": label})
            for path, label in values[0].items()
        ]
    try:
        return [record for value in values if isinstance(value, dict) for record in _annotations(value)]
    except (AttributeError, TypeError, KeyError, IndexError):
        raise InputError(f"{name} is not laid out as Label Studio's tasks are. Export it as CSV.") from None


def _annotations(task: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A record for each annotation of a Label Studio task. Any other object is a record as it is."""
    if not (isinstance(task.get("data"), dict) and "annotations" in task):
        yield task
        return
    for annotation in [each for each in task["annotations"] if not each.get("was_cancelled")] or [{}]:
        answers = {}
        for result in annotation.get("result", ()):
            if chosen := result["value"].get("choices") or [path[-1] for path in result["value"].get("taxonomy", ())]:
                answers[result.get("from_name", "choice")] = chosen
        yield (answers or {"choice": None}) | {key: value for key, value in task["data"].items() if key not in answers}


def _rows_of(records: Iterable[Mapping[str, Any]]) -> list[Row]:
    header = list(dict.fromkeys(key for record in records for key in record))
    return [
        (0, header),
        *((line, [as_cell(record.get(key)) for key in header]) for line, record in enumerate(records, 1)),
    ]


def _without_label_studio_columns(rows: list[Row]) -> list[Row]:
    """Its own numbers would pass for file names and labels. The answer, `choice` by default, comes first."""
    header = [cell.casefold() for cell in rows[0][1]] if rows else []
    if not {"annotation_id", "annotator"} <= set(header):
        return rows
    kept = [place for place, name in enumerate(header) if name not in _LABEL_STUDIO_OWN]
    kept.sort(key=lambda place: header[place] != "choice")
    return [(line, [cells[place] if place < len(cells) else "" for place in kept]) for line, cells in rows]
