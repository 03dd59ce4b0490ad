"""From what the user calls DATA to its catalogue. Each kind of source is a file here, and a row of `_FILE_SOURCES`."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from augwise.data.catalog import Catalog, Decoded, Metadata, Origin, UnreadableError
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.decode import ARRAY_SUFFIXES, HEAD_BYTES, IMAGE_SUFFIXES, decode_file, starts_an_image
from augwise.data.decode.rasters import SIDECAR_SUFFIXES, sidecar
from augwise.data.imageset import evenly_spaced
from augwise.data.loading import listed_as
from augwise.data.parts import stack_of
from augwise.data.reading import Reading
from augwise.data.splits import with_final_splits
from augwise.errors import InputError, listing
from augwise.labels.formats import LABEL_SUFFIXES
from augwise.labels.group_tables import groups_in_paths
from augwise.labels.numbers import Asked
from augwise.labels.reading import with_labels, with_target
from augwise.labels.table import LabelsOption, label_files
from augwise.progress import Notice, Progress
from augwise.sources.arrays import as_array, catalog_array_file, catalog_arrays, catalog_datasets
from augwise.sources.files import ARCHIVE_SUFFIXES, first_bytes, printable, stamper
from augwise.sources.first_release import FIRST_CHOICES, as_first_release
from augwise.sources.folders import catalog_archive, catalog_folder
from augwise.sources.named import NAMED, SHAPES, catalog_named, catalog_shapes
from augwise.sources.parquet import catalog_parquet_file, holds_images
from augwise.sources.scenes import (
    with_scenes_cut,
    with_tiles_grouped,
    without_copied_groups,
)
from augwise.sources.stacks import with_pages_grouped, with_stacks_cut


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


Data = str | os.PathLike[str] | np.ndarray | MapStyle
Source = Callable[[Path, ReadChoices], Catalog]
ARRAY_NAME = "an array"
_FILE_SOURCES: dict[tuple[str, ...], Source] = {
    ARRAY_SUFFIXES: catalog_array_file,
    ARCHIVE_SUFFIXES: catalog_archive,
    (".parquet",): catalog_parquet_file,
}
_THUMBNAILS = 32  # enough to tell one data set from another
_UNKNOWN_SIDE = 32  # where no image can be read


def open_catalog(
    data: Data,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    *,
    like: Reading | None = None,
    task: Asked | None = None,
    progress: Progress | None = None,
) -> Catalog:
    """Every command reads its DATA through this. The columns all hold labels, and `target` comes first.

    Scenes are cut into tiles `like` the images that a model was fitted on. Only a command that gives the `task` can get
    numbers or grades.
    """
    choices = (like or Reading()).for_listing(ReadChoices.parse(read))
    if task and task.read_as:
        choices = choices.model_copy(update={"task": task.read_as})
    if choices.rules:
        choices = choices.model_copy(update=FIRST_CHOICES)
    tables = label_files(labels)
    source = replace(_catalog(data, choices), strict=strict, choices=choices)
    for notice in source.notices if strict else ():
        if isinstance(notice, Notice) and notice.code == "damaged-archive":
            raise InputError(f"{notice} Or leave out --strict to use what is there.")
    if choices.rules:
        catalog = as_first_release(source, tables, target, group)
    else:
        if isinstance(data, str | os.PathLike):
            source = _in_parts(source, Path(data).expanduser(), tables, like, progress or Progress(quiet=True))
        in_paths = partial(groups_in_paths, source)
        source = replace(source, metadata=source.metadata.with_lookup(in_paths))
        catalog = without_copied_groups(with_labels(source, tables))
        catalog = with_target(catalog, source, target, group or catalog.group_name, task)
        if like and like.grouping and group is None and catalog.groups is None and (known := in_paths(like.grouping)):
            text = f"The classifier was fitted with --group {like.grouping}, so that applies here too."
            catalog = replace(catalog, groups=known, group_name=like.grouping).with_notices(Notice("group-kept", text))
        catalog = with_pages_grouped(with_tiles_grouped(catalog, group), group)
    return with_final_splits(replace(catalog, metadata=Metadata()))


def _in_parts(source: Catalog, root: Path, tables: list[str], like: Reading | None, progress: Progress) -> Catalog:
    source = with_stacks_cut(source, progress)
    return source if source.parts else with_scenes_cut(source, root, tables, like, progress)


def is_label_file(path: Path) -> bool:
    """It holds labels for images that lie elsewhere, and so is no DATA."""
    if path.suffix.lower() == ".parquet":
        return path.is_file() and not holds_images(path)
    return not path.is_dir() and path.suffix.lower() in (*LABEL_SUFFIXES, ".ndjson", ".xls")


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
    sample = sample_catalog(catalog, _THUMBNAILS)
    images = []
    for index in range(len(sample.ids)):
        with suppress(UnreadableError), warnings.catch_warnings(action="ignore"):
            images.append(sample.decode(index, 8))
    return images


def sampled_shapes(catalog: Catalog) -> list[tuple[int, int]]:
    """The heights and widths of a few of the images."""
    return [image.native_shape for image in _thumbnails(catalog)]


def typical_side(catalog: Catalog) -> int:
    """The median short side of a few of the images. That of a video's frames is known without decoding them."""
    shapes = [(stack.height, stack.width) for stack in map(stack_of, catalog.parts or ()) if stack]
    return int(np.median([min(shape) for shape in shapes or sampled_shapes(catalog)] or [_UNKNOWN_SIDE]))


def reading_like(catalog: Catalog) -> Reading:
    """Under it `open_catalog` cuts and groups files like these images, before anything is fitted on them."""
    return Reading(side=typical_side(catalog), tile=catalog.choices.tile, **listed_as(catalog))


def _catalog(data: Any, choices: ReadChoices) -> Catalog:
    if not isinstance(data, str | os.PathLike):
        return _catalog_in_memory(data, choices)
    path = Path(data).expanduser()
    if data == SHAPES and not path.exists():
        return catalog_shapes()
    if data in NAMED and not path.exists():
        return catalog_named(str(data))
    if path.is_dir():
        return catalog_folder(path, choices)
    kinds = "a folder of images, a zip or tar archive, an image or a scene, a .parquet, .npz or .npy file"
    if not path.exists():
        raise InputError(f"{path} does not exist. Give {kinds}, or one of: {listing([SHAPES, *NAMED], 20)}.")
    for suffixes, source in _FILE_SOURCES.items():
        if path.name.lower().endswith(suffixes):
            return source(path, choices)
    if path.name.lower().endswith(IMAGE_SUFFIXES) or starts_an_image(first_bytes(path, HEAD_BYTES)):
        return _catalog_image(path)
    raise InputError(f"{path} is no kind of file that augwise reads. Give {kinds}.")


def _catalog_image(path: Path) -> Catalog:
    """Of one file. If it is a scene, it is still to be cut."""
    file = path.parent.resolve() / path.name
    sidecars = filter(None, (sidecar(file, suffix) for suffix in SIDECAR_SUFFIXES))
    stamp = stamper(file.parent, [file.name, *(each.name for each in sidecars)])
    return Catalog(
        name=printable(str(path)),
        ids=[printable(path.name)],
        splits=["train"],
        columns={"label": [None]},
        decoder=lambda index, size, choices: decode_file(file, size, choices),
        origin=Origin(printable(str(file)), lambda index: stamp(file.name), file=lambda index: file),
        layout="one file",
    )


def _catalog_in_memory(data: Any, choices: ReadChoices) -> Catalog:
    if hasattr(data, "__array__"):
        return catalog_arrays(ARRAY_NAME, {"images": as_array(data)})
    if isinstance(data, Mapping) and any(str(key).endswith("images") for key in data):
        return catalog_arrays(ARRAY_NAME, {key: as_array(values) for key, values in data.items()}, choices.task)
    sets = data if isinstance(data, Mapping) else {"train": data}
    if not all(hasattr(each, "__len__") and hasattr(each, "__getitem__") for each in sets.values()):
        raise InputError(
            f"Cannot read images from a {type(data).__name__}. Pass a path, an array or a map-style data set."
        )
    return catalog_datasets(ARRAY_NAME, sets, task=choices.task)
