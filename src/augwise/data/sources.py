"""From what the user calls DATA to its catalogue."""

from __future__ import annotations

import hashlib
import json
import os
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from augwise.data import shapes
from augwise.data.arrays import catalog_array_file, catalog_arrays
from augwise.data.catalog import Catalog, Decoded, UnreadableError
from augwise.data.datasets import as_array, catalog_datasets
from augwise.data.folders import catalog_folder
from augwise.data.imageset import evenly_spaced
from augwise.data.labels import column_name, with_labels_from
from augwise.data.named import NAMED, catalog_named
from augwise.data.splits import with_final_splits
from augwise.errors import InputError, listing, unknown


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


Data = str | os.PathLike[str] | np.ndarray | MapStyle
LabelsOption = str | os.PathLike[str] | None
ARRAY_NAME = "an array"
_THUMBNAILS, _UNKNOWN_SIDE = 32, 32
_GROUP_LIKE = re.compile("patient|subject|slide|scene|specimen|group")


def open_catalog(
    data: Data, labels: LabelsOption = None, target: str | None = None, group: str | None = None, strict: bool = False
) -> Catalog:
    """Every command reads its DATA through this. The columns all hold labels, and `target` comes first."""
    catalog, ignored = _catalog(data), str(labels).lower() == "none" and labels is not None
    if labels is not None and not ignored:
        catalog = with_labels_from(catalog, Path(labels).expanduser(), strict)
    columns = {} if ignored else {name: column for name, column in catalog.columns.items() if any(column)}
    groups = None if group is None else columns.pop(_column(group, "--group", columns, catalog))
    notices = list(catalog.notices)
    if target is not None:
        if group is not None and column_name(group) == column_name(target):
            raise InputError(f"'{target}' cannot be both the --target and the --group. Choose another column for one.")
        target = _column(target, "--target", columns, catalog)
        columns = {target: columns[target]} | columns
    if labels is not None and not ignored:
        if odd := [name for name, values in columns.items() if name != target and _holds_no_classes(name, values)]:
            notices.append(f"Not probed, since few images share a value: {listing(odd)}.")
        suspects = [name for name in columns if _GROUP_LIKE.search(name) and name != target]
        if group is None and suspects:
            notices.append(f"Give --group '{suspects[0]}' if images that share one are alike, or scores inflate.")
        columns = {name: columns[name] for name in sorted(columns, key=suspects.__contains__) if name not in odd}
    return with_final_splits(replace(catalog, columns=columns, groups=groups, notices=notices))


def _column(given: str, option: str, columns: Collection[str], catalog: Catalog) -> str:
    if not columns:
        raise InputError(
            f"{option} {given} needs labels, and {catalog.name} has none. Give them with --labels FILE.csv."
        )
    if column_name(given) not in columns:
        raise unknown(f"column for {option}:", given, columns)
    return column_name(given)


def _holds_no_classes(name: str, values: list[str | None]) -> bool:
    """Notes, dates and measurements, in which a probe could find nothing twice."""
    given = list(filter(None, values))
    return name not in ("label", "class") and len(set(given)) > max(10, len(given) / 2)


def sample_catalog(catalog: Catalog, most: int) -> Catalog:
    """A bounded number of the images, without labels."""
    return catalog.subset(evenly_spaced(np.arange(len(catalog.ids)), most).tolist())


def source_fingerprint(catalog: Catalog) -> str:
    """Of the names, splits and labels, and a few thumbnails: quick, and the same however the images get stored."""
    described = [catalog.ids, catalog.splits, catalog.columns, catalog.groups]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for image in _thumbnails(catalog):
        digest.update(image.pixels.tobytes())
    return digest.hexdigest()[:16]


def _thumbnails(catalog: Catalog) -> list[Decoded]:
    sample, images = sample_catalog(catalog, _THUMBNAILS), []
    for index in range(len(sample.ids)):
        with suppress(UnreadableError), warnings.catch_warnings(action="ignore"):
            images.append(sample.decode(index, 8))
    return images


def typical_side(catalog: Catalog) -> int:
    """The median short side of a few of the images."""
    return int(np.median([min(image.native_shape) for image in _thumbnails(catalog)] or [_UNKNOWN_SIDE]))


def _catalog(data: Any) -> Catalog:
    if not isinstance(data, str | os.PathLike):
        return _catalog_in_memory(data)
    path = Path(data).expanduser()
    if data == shapes.NAME and not path.exists():
        return shapes.catalog_shapes()
    if data in NAMED and not path.exists():
        return catalog_named(str(data))
    if path.is_dir():
        return catalog_folder(path)
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a folder, a .npz file, or one of: {listing([shapes.NAME, *NAMED], 20)}."
        )
    if path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"{path} is a single file. Give a folder of images, or a .npz or .npy file.")
    return catalog_array_file(path)


def _catalog_in_memory(data: Any) -> Catalog:
    if hasattr(data, "__array__"):
        return catalog_arrays(ARRAY_NAME, {"images": as_array(data)})
    if isinstance(data, Mapping) and any(str(key).endswith("images") for key in data):
        return catalog_arrays(ARRAY_NAME, {key: as_array(values) for key, values in data.items()})
    sets = data if isinstance(data, Mapping) else {"train": data}
    if not all(hasattr(each, "__len__") and hasattr(each, "__getitem__") for each in sets.values()):
        raise InputError(
            f"Cannot read images from a {type(data).__name__}. Pass a path, an array or a map-style data set."
        )
    return catalog_datasets(ARRAY_NAME, sets)
