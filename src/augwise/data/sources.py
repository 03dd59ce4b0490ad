"""From what the user calls DATA to its catalogue."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from augwise.data import shapes
from augwise.data.arrays import catalog_array_file, catalog_arrays
from augwise.data.catalog import Catalog, Decoded, UnreadableError
from augwise.data.folders import catalog_folder
from augwise.data.imageset import evenly_spaced
from augwise.errors import InputError, unknown

Data = str | os.PathLike[str] | np.ndarray

ARRAY_NAME = "an array"
_THUMBNAILS, _UNKNOWN_SIDE = 32, 32


def open_catalog(data: Data, labels: str | None = None, target: str | None = None) -> Catalog:
    """Its columns all hold labels, and `target` comes first."""
    if labels is not None and labels.lower() != "none":
        raise InputError(
            f"--labels {labels}: labels are read from class folders or from a .npz file. "
            "Leave the option out, or give --labels none to ignore them."
        )
    catalog = _catalog(data)
    columns = {} if labels else {name: column for name, column in catalog.columns.items() if any(column)}
    if target is not None:
        if not columns:
            raise InputError(f"--target {target} needs labels, and {catalog.name} has none. Leave it out.")
        if target not in columns:
            raise unknown("label column", target, columns)
        columns = {target: columns[target]} | columns
    return replace(catalog, columns=columns)


def sample_catalog(catalog: Catalog, most: int) -> Catalog:
    """A bounded number of the images, without labels."""
    return catalog.subset(evenly_spaced(np.arange(len(catalog.ids)), most).tolist())


def source_fingerprint(catalog: Catalog) -> str:
    """Of the names, splits and labels, and a few thumbnails: quick, and the same however the images get stored."""
    digest = hashlib.sha256(json.dumps([catalog.ids, catalog.splits, catalog.columns], sort_keys=True).encode())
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
        if not hasattr(data, "__array__"):
            raise InputError(f"Cannot read images from a {type(data).__name__}. Pass a path or an array.")
        return catalog_arrays(ARRAY_NAME, {"images": np.asarray(data)})
    path = Path(data).expanduser()
    if data == shapes.NAME and not path.exists():
        return shapes.catalog_shapes()
    if path.is_dir():
        return catalog_folder(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of images, a .npz file, or '{shapes.NAME}'.")
    if path.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"{path} is a single file. Give a folder of images, or a .npz or .npy file.")
    return catalog_array_file(path)
