"""Catalogue a folder: flat, by class, or by split and class."""

from __future__ import annotations

from collections import deque
from pathlib import Path

from augwise.data.catalog import SPLIT_NAMES, Catalog
from augwise.data.decode import IMAGE_SUFFIXES, decode_file
from augwise.errors import InputError, listing
from augwise.storage.run import is_run

_IGNORED_FOLDERS = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir"}


def catalog_folder(root: Path) -> Catalog:
    files, notices = _find_images(root)
    if not files:
        raise InputError(
            f"{root} holds no images. Point to a folder with files such as .jpg, .png or .tif, at any depth."
        )
    has_splits = any(len(parts) > 1 and parts[0].lower() == "train" for parts in files)
    splits: list[str] = []
    labels: list[str | None] = []
    outside = set()
    for parts in files:
        folders = parts[:-1]
        split = SPLIT_NAMES.get(folders[0].lower()) if folders else None
        if split == "unlabeled" or (split and has_splits):
            folders = folders[1:]
        elif has_splits:
            outside.add(parts[0])
            continue
        splits.append(split if split and (has_splits or split == "unlabeled") else "train")
        labels.append(_printable(folders[0]) if folders and split != "unlabeled" else None)
    if outside:
        notices.append(
            f"Left out, being in no split folder: {listing(sorted(outside))}. "
            "Move them into train/ or unlabeled/ to use them."
        )
    paths = ["/".join(parts) for parts in files if parts[0] not in outside]
    return Catalog(
        name=_printable(str(root)),
        ids=[_printable(path) for path in paths],
        splits=splits,
        columns={"label": labels},
        decode=lambda index, side: decode_file(root / paths[index], side),
        notices=notices,
    )


def _printable(name: str) -> str:
    """A file name need not be valid UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _find_images(root: Path) -> tuple[list[tuple[str, ...]], list[str]]:
    """Each image's path below `root`, sorted. A folder is entered once, by its real name if it has one."""
    files, notices, seen = [], [], set()
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen or real in root.resolve().parents:
            continue
        seen.add(real)
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            notices.append(f"Cannot list {folder}: {error.strerror}. Its images are left out.")
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _IGNORED_FOLDERS:
                continue
            if not entry.is_dir():
                if entry.suffix.lower() in IMAGE_SUFFIXES:
                    files.append(entry.relative_to(root).parts)
            elif not is_run(entry):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(entry)
    return sorted(files), notices
