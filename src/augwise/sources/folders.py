"""Catalogue a folder or an archive of image files: flat, by class, or by split and class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from augwise.data.catalog import Catalog, Columns, File, Metadata, Origin
from augwise.data.choices import ReadChoices
from augwise.data.decode import ARRAY_SUFFIXES, STACK_SUFFIXES, decode_file
from augwise.data.names import OTHER_SENSOR, mentions_masks, without_sensor_words
from augwise.errors import InputError, listing
from augwise.labels.formats import LABEL_SUFFIXES
from augwise.progress import Notice
from augwise.sources.files import (
    ARCHIVE_SUFFIXES,
    Folder,
    archive_stem,
    list_archive,
    list_folder,
    printable,
)
from augwise.sources.image_files import image_files, with_files_joined
from augwise.sources.layout import Layout, understand
from augwise.sources.masks import without_masks
from augwise.sources.outputs import without_outputs
from augwise.sources.parquet import catalog_parquet, holds_images
from augwise.sources.sidecars import with_dicom_headers, with_sidecars

# Files of these kinds may well hold images, so the user is told that they are not read.
_DATA_SUFFIXES = (
    *(".nrrd", ".mha", ".mhd", ".mrc", ".h5", ".hdf5", ".hdf", ".nc", ".mat", ".fits", ".fit"),
    *(".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".czi", ".nd2", ".lif", ".lsm", ".ims", ".dm3", ".dm4", ".img", ".ecw"),
    *(".raw", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2", ".psd", ".exr", ".jxl", ".tga", ".svg"),
    *(".pdf", ".pt", ".pkl", ".tfrecord", ".tfrec", ".arrow", ".mdb"),
    *(".7z", ".rar", ".gz", ".zst", ".parquet", *ARRAY_SUFFIXES, *ARCHIVE_SUFFIXES),
)
_SENSORS = "depth or thermal pictures of what a photograph shows"


def catalog_folder(root: Path, choices: ReadChoices) -> Catalog:
    """If it has no images of its own, those of its archives or Parquet files are read."""
    folders, notices = list_folder(root)
    folders = without_outputs(folders, root)
    images = image_files(folders)
    if not images:
        folders = without_outputs([each for folder in folders for each in _with_archives_opened(root, folder)], root)
        images = image_files(folders)
    return _catalog_files(root, folders, images, notices, choices)


def catalog_archive(path: Path, choices: ReadChoices) -> Catalog:
    folders = without_outputs(list_archive(path), path)
    return _catalog_files(path, folders, image_files(folders), [], choices)


def _catalog_files(
    root: Path, folders: list[Folder], images: list[Folder], notices: list[Notice], choices: ReadChoices
) -> Catalog:
    damage = dict.fromkeys(notice for folder in folders for notice in folder.damage)
    notices = notices + [Notice("damaged-archive", text) for text in damage]
    shards = [] if images else _parquet_shards(folders)
    # Beside pictures, volumes and videos are mostly what those were taken from. So there they must be asked for.
    has_pictures = any(not mentions_masks(folder.prefix + name) for folder in images for name in folder.names)
    if (choices.frames or choices.pages == "all" or not (has_pictures or shards)) and _ending(folders, STACK_SUFFIXES):
        images = image_files(folders, with_stacks=True)
    if not images:
        return _catalog_without_image_files(root, folders, shards, notices, choices)
    notices = notices + _unread(folders, images, ())
    images, joined = with_files_joined(images, choices)
    notices += joined
    for kind, without in () if choices.masks else (("masks", without_masks), (_SENSORS, _without_other_sensors)):
        images, paths = without(images)
        if paths:
            left = f"Left out {len(paths):,} {kind}: {listing(map(printable, paths), 3)}."
            notices.append(Notice("companions-left-out", f"{left} To read them as images, give --read masks=keep."))

    layout = _layout_of(root, images, choices)
    notices += [
        Notice(notice.code, printable(notice)) for notice in layout.notices() + _outside_notices(layout, images)
    ]
    files = {printable(folder.prefix + name): folder.file(name) for folder, name in _ending(folders, LABEL_SUFFIXES)}
    classes = frozenset(printable(label) for _, label in layout.places.values() if label)
    catalog = replace(_catalog_images(root, images, layout), notices=notices, metadata=Metadata(files, classes=classes))
    return with_sidecars(with_dicom_headers(catalog, images), folders, images)


def _without_other_sensors(images: Sequence[Folder]) -> tuple[list[Folder], list[str]]:
    """The folders that remain, and the paths of such files as xyz/12.tiff beside rgb/12.png. They are no more parts."""
    paths = [folder.prefix + name for folder in images for name in folder.names]
    suspects = set(filter(OTHER_SENSOR.search, paths))
    photographs = {without_sensor_words(path) for path in paths if path not in suspects} if suspects else set()
    found = {path for path in suspects if without_sensor_words(path) in photographs}
    rest = (replace(folder, names=[n for n in folder.names if folder.prefix + n not in found]) for folder in images)
    return [folder for folder in rest if folder.names], sorted(found)


def _layout_of(root: Path, images: Sequence[Folder], choices: ReadChoices) -> Layout:
    counts: Counter[tuple[str, ...]] = Counter()
    for folder in images:
        counts[folder.levels] += len(folder.names)
    own_name = root.resolve().name if root.is_dir() else archive_stem(root.name)
    return understand(counts, own_name, literally=choices.folders == "classes")


def _catalog_images(root: Path, images: Sequence[Folder], layout: Layout) -> Catalog:
    homes = [folder for folder in images for _ in folder.names]
    names = [name for folder in images for name in folder.names]
    places = [layout.places[folder.levels] for folder in homes]
    source = printable(str(root.resolve()))
    columns: Columns = {"label": [label and printable(label) for _, label in places]}
    if layout.products:
        columns["product"] = [printable(layout.products[folder.levels]) for folder in homes]

    def file(index: int) -> File:
        return homes[index].file(names[index])

    return Catalog(
        name=printable(str(root)),
        ids=[printable(folder.prefix + name) for folder, name in zip(homes, names, strict=True)],
        splits=[split for split, _ in places],
        columns=columns,
        decoder=lambda index, size, choices: decode_file(file(index), size, choices),
        origin=Origin(source, lambda index: homes[index].stamp(names[index]), file=file),
        layout=printable(layout.in_words()),
    )


def _parquet_shards(folders: Sequence[Folder]) -> list[tuple[Folder, str]]:
    return [(folder, name) for folder, name in _ending(folders, (".parquet",)) if holds_images(folder.file(name))]


def _catalog_without_image_files(
    root: Path, folders: Sequence[Folder], found: list[tuple[Folder, str]], notices: list[Notice], choices: ReadChoices
) -> Catalog:
    shards = {folder.prefix + name: folder.file(name) for folder, name in found}
    unread = _unread(folders, [], shards)
    if not shards:
        remedy = "Point to a folder with files such as .jpg, .png or .tif, at any depth."
        raise InputError(" ".join([f"{root} holds no images.", *unread, remedy]))
    catalog = catalog_parquet(root, shards, " ".join(folder.stamp(name) for folder, name in found), choices)
    return replace(catalog, notices=notices + unread + catalog.notices)


def _ending(folders: Sequence[Folder], suffixes: tuple[str, ...]) -> list[tuple[Folder, str]]:
    return [(folder, name) for folder in folders for name in folder.names if name.lower().endswith(suffixes)]


def _with_archives_opened(root: Path, folder: Folder) -> Iterator[Folder]:
    """An archive's name counts as a folder's, unless it is only the name of all the shards here."""
    stems = {name: archive_stem(name) for name in folder.names if name.lower().endswith(ARCHIVE_SUFFIXES)}
    yield replace(folder, names=[name for name in folder.names if name not in stems])
    several = len(set(stems.values())) > 1
    for name, stem in stems.items():
        path = folder.prefix + name
        yield from list_archive(root / path, path + "/", (*folder.levels, stem) if several else folder.levels)


def _unread(folders: Sequence[Folder], images: Sequence[Folder], used: Collection[str]) -> list[Notice]:
    read = {folder.prefix: set(folder.names) for folder in images}
    paths = [
        printable(folder.prefix + name)
        for folder in folders
        for name in sorted(set(folder.names) - read.get(folder.prefix, set()))
        if name.lower().endswith(_DATA_SUFFIXES + STACK_SUFFIXES)
        and name != "metadata.parquet"
        and folder.prefix + name not in used
    ]
    if not paths:
        return []
    remedy = "Give an archive or an array as DATA by itself, and convert any other kind to PNG or TIFF."
    if any(path.lower().endswith(STACK_SUFFIXES) for path in paths):
        remedy = "To read volumes and videos beside pictures, give --read pages=all or --read frames=N."
    return [
        Notice(
            "unread-data", f"{len(paths):,} of the files may hold data, and are not read: {listing(paths)}. {remedy}"
        )
    ]


def _outside_notices(layout: Layout, images: Sequence[Folder]) -> list[Notice]:
    outside = set(layout.outside)
    names: set[str] = set()
    for folder in images:
        if folder.levels in outside:
            names.update(folder.levels[layout.depth :][:1] or folder.names)
    if not names:
        return []
    text = f"Read as unlabelled, being in no split folder: {listing(sorted(names))}."
    return [Notice("outside-splits", f"{text} If the folders are all classes, give --read folders=classes.")]
