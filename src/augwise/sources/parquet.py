"""Catalogue Parquet files as Hugging Face writes them: a column of encoded images, beside columns of labels."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from augwise.data.cache import short_hash
from augwise.data.catalog import Catalog, Columns, Decoded, File, Metadata, Origin, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import decode_file
from augwise.data.decode.planes import require_bytes
from augwise.data.names import mentions_masks, split_in
from augwise.errors import InputError, listing
from augwise.labels.columns import LABEL_HEADERS, column_name
from augwise.labels.formats import as_cell, import_parquet
from augwise.progress import Notice
from augwise.sources.arrays import label_cells
from augwise.sources.files import Member, file_stamp, printable

_ROW_GROUPS_KEPT = 2


def catalog_parquet_file(path: Path, choices: ReadChoices) -> Catalog:
    if not holds_images(path):
        raise InputError(f"{path} has no column of images. If it holds labels, give it as --labels for their folder.")
    return catalog_parquet(path, {path.name: path}, file_stamp(str(path.resolve().parent), path.name), choices)


def holds_images(file: File) -> bool:
    with _opened(file) as table:
        return bool(_image_columns(table))


def catalog_parquet(root: Path, files: Mapping[str, File], stamp: str, choices: ReadChoices) -> Catalog:
    """`files` are by their path below `root`, which names their split. `stamp` changes when any of them does."""
    ids: list[str] = []
    splits: list[str] = []
    places: list[tuple[str, int, int]] = []  # file, row group and row
    given: dict[str, dict[int, tuple[Any, list[str]]]] = {}  # by column and image: its label, and the class names
    named: set[str] = set()
    for path, file in files.items():
        with _opened(file) as table:
            image, *unread = _image_columns(table)
            for name, values, classes in _label_columns(table):
                named.update(classes)
                given.setdefault(name, {}).update({row: (value, classes) for row, value in enumerate(values, len(ids))})
            ids += [printable(f"{path}/{name}") for name in _image_names(table, image)]
            groups = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
            places += [(path, group, row) for group, count in enumerate(groups) for row in range(count)]
        split = next(filter(None, map(split_in, reversed(path.split("/")))), "train")
        splits += [split] * (len(ids) - len(splits))
    if not ids:
        raise InputError(f"{root} holds no images. Give Parquet files with rows.")
    columns: Columns = {
        name: _cells([given[name].get(row, (None, [])) for row in range(len(ids))], choices, f"'{name}' in {root}")
        for name in sorted(given, key=lambda name: name not in LABEL_HEADERS)
    }
    lock = threading.Lock()
    version = short_hash(stamp.encode(errors="surrogatepass"))

    @lru_cache(_ROW_GROUPS_KEPT)
    def encoded(path: str, group: int) -> Any:
        with _opened(files[path]) as table:
            require_bytes(table.metadata.row_group(group).total_byte_size)
            return table.read_row_group(group, _image_columns(table)[:1], use_threads=False).column(0)

    def decode(index: int, size: int, choices: ReadChoices) -> Decoded:
        path, group, row = places[index]
        with lock:
            cell = encoded(path, group)[row].as_py()
        if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
            raise UnreadableError("its row holds no image")
        return decode_file(Member(root, ids[index], len(content), lambda: content), size, choices)

    chosen = f"The images are those of the column '{image}'. Not read: {listing(unread)}."
    return Catalog(
        name=printable(str(root)),
        ids=ids,
        splits=splits if len(set(splits)) > 1 else ["train"] * len(ids),
        columns=columns,
        decoder=decode,
        notices=[Notice("image-columns", chosen)] if unread else [],
        origin=Origin(printable(str(root.resolve())), lambda index: f"{version} {ids[index]}"),
        tabular=True,
        metadata=Metadata(classes=frozenset(named)),
        layout=f"Parquet, with the images in the column '{image}'",
    )


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    parquet = import_parquet()
    try:
        with file.open("rb") as stream:
            yield parquet.ParquetFile(stream)
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {file}: {str(error).rstrip('.')}. Copy or download it again.") from None


def _image_columns(table: Any) -> list[str]:
    """Those of bytes, or of structs with bytes. Masks come last."""
    names = [
        field.name
        for field in table.schema_arrow
        if "binary" in str(field.type) and not str(field.type).startswith(("list", "large_list"))
    ]
    return sorted(names, key=lambda name: (name not in ("image", "img"), mentions_masks(name)))


def _image_names(table: Any, image: str) -> list[str]:
    """The names of the files that the rows were made from, if each has its own. Otherwise the rows' numbers."""
    count = table.metadata.num_rows
    if any(column.path == f"{image}.path" for column in table.schema):
        paths = [(cell or {}).get("path") for cell in table.read([f"{image}.path"]).column(0).to_pylist()]
        if len(names := dict.fromkeys(PurePosixPath(path).name for path in paths if path)) == count:
            return list(names)
    return list(map(str, range(count)))


def _label_columns(table: Any) -> Iterator[tuple[str, list[Any], list[str]]]:
    """Each one's name, its values, and the names of its classes. Those that have such names come first."""
    features: dict[str, Any] = {}
    with suppress(TypeError, KeyError, ValueError):
        features = json.loads(table.schema_arrow.metadata[b"huggingface"])["info"]["features"]
    names = [
        field.name
        for field in table.schema_arrow
        if not any(kind in str(field.type) for kind in ("binary", "struct", "float", "double"))
        or column_name(field.name) in LABEL_HEADERS
    ]
    names = [name for name in names if name not in _image_columns(table)]
    for name in sorted(names, key=lambda name: not _class_names(features.get(name))):
        yield column_name(name), table.read([name]).column(0).to_pylist(), _class_names(features.get(name))


def _class_names(feature: Any) -> list[str]:
    """Of a ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    return feature.get("names") or _class_names(feature.get("feature")) if isinstance(feature, dict) else []


def _cells(given: list[tuple[Any, list[str]]], choices: ReadChoices, what: str) -> list[str | None]:
    if any(classes or isinstance(value, list) for value, classes in given):
        return label_cells(given, choices.task, what)
    return [None if value == -1 else as_cell(value) or None for value, _ in given]
