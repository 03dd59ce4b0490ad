"""Catalogue a folder: flat, by class, or by split and class."""

from __future__ import annotations

import os
import sys
from collections import deque
from pathlib import Path

from augwise.data.catalog import SPLIT_NAMES, Catalog, Origin
from augwise.data.decode import decode_file
from augwise.data.labels.paths import looks_like_a_file
from augwise.errors import InputError, listing
from augwise.storage.run import is_run

_IGNORED_FOLDERS = {"__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir"}


def catalog_folder(root: Path) -> Catalog:
    folders, notices = _find_images(root)
    if not folders:
        raise InputError(
            f"{root} holds no images. Point to a folder with files such as .jpg, .png or .tif, at any depth."
        )
    has_splits = any(parts and parts[0].lower() == "train" for parts in folders)
    paths: list[str] = []
    splits: list[str] = []
    labels: list[str | None] = []
    outside: set[str] = set()
    for parts, names in sorted(folders.items()):
        split = SPLIT_NAMES.get(parts[0].lower()) if parts else None
        if has_splits and not split:
            outside.update(parts[:1] or names)
            continue
        split = split if has_splits or split == "unlabeled" else None
        below, prefix = parts[1:] if split else parts, "".join(part + "/" for part in parts)
        paths += [prefix + name for name in names]
        splits += [split or "train"] * len(names)
        labels += [_printable(below[0]) if below and split != "unlabeled" else None] * len(names)
    if outside:
        notices.append(
            f"Left out, being in no split folder: {listing(sorted(outside))}. "
            "Move them into train/ or unlabeled/ to use them."
        )
    real = str(root.resolve())
    return Catalog(
        name=_printable(str(root)),
        ids=[_printable(path) for path in paths],
        splits=splits,
        columns={"label": labels},
        decode=lambda index, side: decode_file(Path(real, paths[index]), side),
        notices=notices,
        origin=Origin(_printable(real), lambda index: _stamp(real, paths[index])),
    )


def _stamp(root: str, path: str) -> str:
    try:
        status = os.stat(f"{root}/{path}")  # noqa: PTH116 (pathlib would triple the time of a second start)
    except OSError:
        return path
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _printable(name: str) -> str:
    """A file name need not be valid UTF-8."""
    return (
        name
        if name.isascii()
        else name.encode(errors=sys.getfilesystemencodeerrors()).decode(errors="backslashreplace")
    )


def _find_images(root: Path) -> tuple[dict[tuple[str, ...], list[str]], list[str]]:
    """The images in each folder below `root`, sorted. A folder is entered once, by its real name if it has one."""
    found, notices, seen = {}, [], set(root.resolve().parents)
    waiting = deque([root])
    while waiting:
        folder, names = waiting.popleft(), []
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            notices.append(f"Cannot list {folder}: {error.strerror}. Its images are left out.")
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _IGNORED_FOLDERS:
                continue
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                if looks_like_a_file(entry.name):
                    names.append(entry.name)
            elif not is_run(Path(entry)):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(Path(entry))
        if names:
            found[folder.relative_to(root).parts] = names
    return found, notices
