"""Labels that come with each image: in its DICOM header, or in a small file of the same name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from augwise.data.catalog import Catalog, File
from augwise.data.decode import ARRAY_SUFFIXES, HEAD_BYTES, PICTURE_SUFFIXES
from augwise.data.decode.medical import DICOM_SUFFIXES, header_values, is_dicom
from augwise.data.imageset import evenly_spaced
from augwise.labels.columns import LABEL_HEADERS, column_name
from augwise.labels.formats import as_cell
from augwise.sources.files import Folder, first_bytes

_HEADERS_SAMPLED = 300
_MOST_BYTES = 1 << 20  # of a file that describes one image
_NO_DICOM = PICTURE_SUFFIXES + ARRAY_SUFFIXES


def with_dicom_headers(catalog: Catalog, images: Sequence[Folder]) -> Catalog:
    """Any attribute, such as PatientID, can then be the --group or the --target."""
    first = next(
        (folder.file(name) for folder in images for name in folder.names if not name.lower().endswith(_NO_DICOM)), None
    )
    if first is None or not (first.name.lower().endswith(DICOM_SUFFIXES) or is_dicom(first_bytes(first, HEAD_BYTES))):
        return catalog
    files = [folder.file(name) for folder in images for name in folder.names]
    # Reading every header takes long, so a sample says whether a patient has several images.
    spread = evenly_spaced(np.arange(len(files)), _HEADERS_SAMPLED).tolist()
    sample = [files[index] for index in sorted({*range(len(files))[:_HEADERS_SAMPLED], *spread})]
    patients = list(filter(None, header_values(sample, "PatientID") or ()))
    repeated = len(set(patients)) < len(patients)
    lookup = cache(lambda name: header_values(files, name))
    return replace(catalog, metadata=catalog.metadata.with_lookup(lookup, ["PatientID"] if repeated else []))


def with_sidecars(catalog: Catalog, folders: Sequence[Folder], images: Sequence[Folder]) -> Catalog:
    """As in a WebDataset, where 12.cls or 12.json holds the label of 12.jpg. Class folders on the disk come first."""
    classes, described = (_beside(folders, images, suffix) for suffix in (".cls", ".json"))

    def lookup(name: str) -> list[str | None] | None:
        values = [_fields(file).get(name) or None for file in described]
        return values if any(values) else None

    first = _fields(next(filter(None, described), None))
    found = replace(catalog, metadata=catalog.metadata.with_lookup(lookup, first))
    if any(catalog.columns["label"]) and ".tar" not in catalog.name + catalog.ids[0]:
        return found
    if any(classes):
        labels = [_text(file) if file else None for file in classes]
    else:
        labels = next((lookup(key) or [] for key in (*LABEL_HEADERS, "cls") if key in first), [])
    if not labels:
        return found
    layout = f"{catalog.layout}; labels in a file beside each image"
    read = set(map(str, filter(None, described)))
    unread = {path: file for path, file in catalog.metadata.files.items() if str(file) not in read}
    return replace(found, columns={"label": labels}, layout=layout, metadata=replace(found.metadata, files=unread))


def _text(file: File) -> str | None:
    return first_bytes(file, _MOST_BYTES).decode(errors="replace").strip() or None


def _beside(folders: Sequence[Folder], images: Sequence[Folder], suffix: str) -> list[File | None]:
    """For each image, its file with this suffix. Nothing, if there are none at all."""
    present = {folder.prefix: {name for name in folder.names if name.endswith(suffix)} for folder in folders}

    def find(folder: Folder, image: str) -> File | None:
        names = (image.rpartition(".")[0] + suffix, image.partition(".")[0] + suffix, image + suffix)
        return next((folder.file(name) for name in names if name in present[folder.prefix]), None)

    return [find(folder, name) for folder in images for name in folder.names] if any(present.values()) else []


def _fields(file: File | None) -> dict[str, str]:
    with suppress(ValueError, AttributeError, RecursionError):
        if file is not None:
            return {
                column_name(key): as_cell(value) for key, value in json.loads(first_bytes(file, _MOST_BYTES)).items()
            }
    return {}
