"""Catalogue map-style data sets, whose items are an image, an (image, label) pair, or a dict of both."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from augwise.data.catalog import SPLIT_NAMES, Catalog, Decoded, Metadata, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode.pictures import picture_pixels
from augwise.data.decode.planes import stored
from augwise.errors import InputError, unknown
from augwise.labels.findings import cells_of_matrix, findings_cell
from augwise.sources.arrays import channels_last

# Of an item that is a dict.
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")


def catalog_datasets(
    name: str, sets: Mapping[str, Any], labels: Mapping[str, Sequence[Any]] | None = None, task: str | None = None
) -> Catalog:
    """`sets` is by split. Without `labels`, every item is fetched once for its label."""
    items: list[tuple[Any, int]] = []
    ids: list[str] = []
    splits: list[str] = []
    given: list[tuple[Any, Sequence[Any]]] = []
    named: set[str] = set()
    for split, dataset in sets.items():
        if split not in SPLIT_NAMES:
            raise unknown("split", str(split), SPLIT_NAMES)
        positions = range(len(dataset))
        items += [(dataset, position) for position in positions]
        ids += [f"{split}/{position}" for position in positions]
        splits += [SPLIT_NAMES[split]] * len(positions)
        classes = getattr(dataset, "classes", None) or getattr(dataset, "categories", None) or ()
        named.update(map(str, classes))
        given += [(label, classes) for label in (labels[split] if labels else _labels_of(dataset))]
    if not items:
        raise InputError(f"{name} holds no images. Give a data set with items.")
    lock = threading.Lock()  # a data set may hold an open file

    def decode(index: int, image_size: int, choices: ReadChoices) -> Decoded:
        dataset, position = items[index]
        try:
            with lock:
                pixels = _pixels(_unpacked(dataset[position])[0], f"Item {position} of {name}")
        except OSError as error:
            raise UnreadableError(str(error)) from None
        return stored(pixels, image_size)

    columns = {"label": label_cells(given, task, name)}
    return Catalog(name, ids, splits, columns, decode, metadata=Metadata(classes=frozenset(named)), layout="a data set")


def _labels_of(dataset: Any) -> list[Any]:
    labels = []
    for position in range(len(dataset)):
        try:
            item = dataset[position]
        except OSError:
            item = (None, None)  # it is named when the images are read
        if not isinstance(item, tuple | list | Mapping):
            return [None] * len(dataset)
        labels.append(_unpacked(item)[1])
    return labels


def _unpacked(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image = next((item[key] for key in _IMAGE_KEYS if key in item), None)
        label = next((item[key] for key in _LABEL_KEYS if key in item), None)
        return image, label
    image, label, *_ = (*item, None, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def _pixels(image: Any, what: str) -> np.ndarray:
    if isinstance(image, Image.Image):
        return picture_pixels(ImageOps.exif_transpose(image), ReadChoices())
    if not hasattr(image, "__array__"):
        raise InputError(f"{what} holds a {type(image).__name__}. Give a Pillow image, an array or a tensor.")
    return channels_last(as_array(image)[None], what)[0]


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, perhaps of a type that NumPy lacks
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def label_cells(given: Sequence[tuple[Any, Sequence[Any]]], task: str | None, name: str) -> list[str | None]:
    """From each image's label and its data set's class names. A label may be a list of classes or a row of 0 and 1."""
    rows = {index: row for index, (label, _) in enumerate(given) if (row := _as_row(label)) is not None}
    if all(len(row) == 1 for row in rows.values()):
        return [_class_name(rows[i][0] if i in rows else label, classes) for i, (label, classes) in enumerate(given)]
    widths = {len(row) for row in rows.values()}
    values = {value for row in rows.values() for value in row}
    named = {len(classes) for _, classes in given} - {0}
    if len(widths) == 1 and values and values <= {0, 1} and named <= widths:
        classes = given[min(rows)][1]
        marks = np.full((len(given), widths.pop()), np.nan)
        marks[list(rows)] = list(rows.values())
        names = classes if len(classes) == marks.shape[1] else range(marks.shape[1])
        return cells_of_matrix(marks, list(map(str, names)), task, f"the labels of {name}")
    if not all(isinstance(value, str | int) for value in values):
        return [None] * len(given)  # coordinates or measurements
    return [
        findings_cell(filter(None, (_class_name(each, classes) for each in rows[index]))) if index in rows else None
        for index, (_, classes) in enumerate(given)
    ]


def _as_row(label: Any) -> list[Any] | None:
    if isinstance(label, list | tuple | set):
        return list(label) if all(np.isscalar(each) for each in label) else None
    return as_array(label).tolist() if getattr(label, "ndim", 0) == 1 else None


def _class_name(label: Any, classes: Sequence[Any]) -> str | None:
    if label is None or isinstance(label, str):
        return label or None
    number = as_array(label)
    if number.size != 1 or number.dtype.kind not in "biuf" or not number.item() >= 0:
        return None
    if (code := int(number.item())) != number.item():
        raise InputError(f"The data set has the label {number.item():g}. Give class numbers or names.")
    return str(classes[code]) if code < len(classes) else str(code)
