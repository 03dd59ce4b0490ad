"""Catalogue arrays, in memory or in a .npy or .npz file, and map-style data sets."""

from __future__ import annotations

import mmap
import re
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from augwise.data.catalog import SPLIT_NAMES, Catalog, Decoded, Metadata, UnreadableError
from augwise.data.choices import ReadChoices
from augwise.data.decode import read_array_header
from augwise.data.decode.pictures import picture_pixels
from augwise.data.decode.planes import stored
from augwise.data.pixels import MAX_CHANNELS
from augwise.errors import InputError, listing, unknown
from augwise.labels.findings import cells_of_matrix, findings_cell
from augwise.storage.scratch import private_folder

_MOST_UNPACKED_BYTES = 32e9  # a .npz cannot be read in place
_LARGEST_IN_MEMORY = 100e6  # bytes; a larger array is unpacked to the disk
_IMAGES_BETWEEN_RELEASES = 1024  # of a mapped file's pages

# Of an item that is a dict.
_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target")


def catalog_array_file(path: Path, choices: ReadChoices) -> Catalog:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        arrays = _arrays_in(path) if zipped else {"images": np.load(path, mmap_mode="r", allow_pickle=False)}
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Save the images as .npy, which is read in place.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects, or is no NumPy file" if re.search("pickle|objects", str(error)) else error
        raise InputError(
            f"Cannot read {path}: {cause}. Save plain arrays, as np.savez(file, images=..., labels=...) does."
        ) from None
    return catalog_arrays(str(path), arrays, choices.task)


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if (size := sum(member.file_size for member in members)) > _MOST_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to {size / 1e9:,.0f} GB, and a .npz may hold {_MOST_UNPACKED_BYTES / 1e9:.0f}. "
                "Save the images as .npy, which is read in place, and give their labels with --labels."
            )
        return {member.filename.removesuffix(".npy"): _unpacked(archive, member) for member in members}


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """A large array goes to a nameless file, since its images get another copy when they are stored."""
    with archive.open(member) as stream:
        if member.file_size > _LARGEST_IN_MEMORY:
            shape, fortran, dtype = read_array_header(stream)
            with suppress(OSError):  # then memory is all there is
                folder = private_folder()
                if not dtype.hasobject and 2 * member.file_size < shutil.disk_usage(folder).free:
                    with tempfile.TemporaryFile(dir=folder) as file:
                        shutil.copyfileobj(stream, file, 1 << 20)
                        file.flush()
                        return np.memmap(file, dtype, "r", shape=shape, order="F" if fortran else "C")
            stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _release(arrays: Iterable[np.ndarray]) -> None:
    """The pages of a mapped file count as the process's memory until it gives them back."""
    for array in arrays:
        if (
            isinstance(array, np.memmap)
            and array.mode == "r"
            and isinstance(array.base, mmap.mmap)
            and hasattr(mmap, "MADV_DONTNEED")
        ):
            array.base.madvise(mmap.MADV_DONTNEED)


def catalog_arrays(name: str, arrays: Mapping[str, np.ndarray], task: str | None = None) -> Catalog:
    """From `images` and `labels`, or `SPLIT_images` and `SPLIT_labels`; `classes` names integer labels."""
    prefixes = {"": "train"} | {f"{spelling}_": split for spelling, split in SPLIT_NAMES.items()}
    ids: list[str] = []
    splits: list[str] = []
    images: list[np.ndarray] = []
    counts: dict[str, int] = {}
    for prefix, split in prefixes.items():
        if (key := f"{prefix}images") in arrays:
            batch = channels_last(np.asarray(arrays[key]), f"'{key}' in {name}")
            images.extend(batch)
            ids += [f"{key}/{index}" for index in range(len(batch))]
            splits += [split] * len(batch)
            counts[f"{prefix}labels"] = len(batch)
    if not images:
        raise InputError(
            f"{name} holds no images (its arrays: {listing(arrays) or 'none'}). Name them 'images' and "
            "'labels', or 'train_images', 'train_labels', 'test_images' and 'test_labels'."
        )
    if any(np.ndim(arrays.get(key, 0)) == 2 and arrays[key].shape[1] > 1 for key in counts):
        labels = _matrix_cells(arrays, counts, name, task)
    else:
        labels = [label for key, count in counts.items() for label in _class_names(arrays, key, count, name)]

    def decode(index: int, size: int, choices: ReadChoices) -> Decoded:
        if index % _IMAGES_BETWEEN_RELEASES == 0:
            _release(arrays.values())
        return stored(images[index], size)

    metadata = Metadata(classes=frozenset(map(_text, arrays.get("classes", ()))))
    return Catalog(name, ids, splits, {"label": labels}, decode, metadata=metadata, layout="arrays")


def channels_last(images: np.ndarray, what: str) -> np.ndarray:
    shape = list(images.shape)
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] < images.shape[3] and images.shape[3] not in (1, 3):
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or images.dtype.kind not in "buif" or 0 in shape[1:] or images.shape[3] > MAX_CHANNELS:
        raise InputError(
            f"{what} is {images.dtype} of shape {shape}. Give numbers shaped [N,H,W], [N,H,W,C] or [N,C,H,W], "
            f"with at most {MAX_CHANNELS} channels."
        )
    if images.dtype.kind in "iu" and images.dtype.itemsize > 2 and images.size:
        return images.astype(np.uint8) if images.min() >= 0 and images.max() <= 255 else images
    return images


def _matrix_cells(
    arrays: Mapping[str, np.ndarray], counts: Mapping[str, int], name: str, task: str | None
) -> list[str | None]:
    """Of labels [image, class], by split. A row of negative numbers or NaN means that the image has no label."""
    width = max(arrays[key].shape[1] for key in counts if np.ndim(arrays.get(key, 0)) == 2)
    classes = [_text(label) for label in arrays.get("classes", range(width))]
    parts = {key: arrays.get(key, np.full((count, width), np.nan)) for key, count in counts.items()}
    for key, part in parts.items():
        numeric = part.dtype.kind in "buif" and part.shape == (counts[key], len(classes))
        if not numeric or not np.isin(part[~np.isnan(part)], (-1, 0, 1)).all():
            raise InputError(
                f"'{key}' in {name} has shape {list(part.shape)}. Give one label for each of {counts[key]}, "
                f"or for each a row of {len(classes)} zeros and ones."
            )
    marks = np.concatenate(list(parts.values())).astype(float)
    if (marks == 0).any():  # otherwise -1 stands for absent
        marks[(marks < 0).all(axis=1)] = np.nan
    return cells_of_matrix(marks, classes, task, f"the labels of {name}")


def _class_names(arrays: Mapping[str, np.ndarray], key: str, count: int, name: str) -> list[str | None]:
    """A negative number, NaN or empty text means that the image has no label."""
    if key not in arrays:
        return [None] * count
    labels = arrays[key]
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(f"'{key}' in {name} has shape {list(labels.shape)}. Give one label for each of {count}.")
    if labels.dtype.kind in "US":
        return [_text(label) or None for label in labels.reshape(-1)]
    numbers = np.nan_to_num(labels.reshape(-1), nan=-1)
    if (numbers != numbers.astype(np.int64)).any():
        raise InputError(f"'{key}' in {name} holds fractions. Give class numbers or names.")
    classes = [_text(label) for label in arrays.get("classes", ())]
    if classes and count and numbers.max() >= len(classes):
        raise InputError(
            f"'{key}' in {name} goes up to {numbers.max():g}, but 'classes' names only {len(classes)}. "
            "Count the labels from 0."
        )
    return [None if n < 0 else classes[n] if classes else str(n) for n in numbers.astype(np.int64).tolist()]


def _text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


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
                pixels = _pixels(_image_and_label(dataset[position])[0], f"Item {position} of {name}")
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
        labels.append(_image_and_label(item)[1])
    return labels


def _image_and_label(item: Any) -> tuple[Any, Any]:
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
