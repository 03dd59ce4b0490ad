"""The one rule for every file that a verb writes where the user says.

An input is never replaced. What a file is decides the rest, whichever verb would write over it: a page, a picture or
embeddings can be made again, and are replaced. Anything else may hold someone's work, and needs `overwrite`.
"""

from __future__ import annotations

import os
import zipfile
from contextlib import suppress
from pathlib import Path

from augwise.errors import InputError
from augwise.storage.files import require_writable, writing
from augwise.storage.run import is_any_run

EMBEDDING_ARRAYS = ("embeddings", "paths", "labels", "splits", "format_version")
# What augwise's files of each kind hold near their start or their end.
_REPLACEABLE = {
    ".csv": (
        b"path,e0",
        b"path,score,flagged,",
        b"path,area_",
        b"path,class,area,x,y,",
        b"group,label,images,telling,",
    ),
    ".html": (b"<footer>Made by augwise ",),
    ".png": (b"Software\0augwise",),
    ".tif": (b"augwise map\0",),
}
# People correct predictions by hand, and ship the others.
_KEPT = {
    ".csv": (b"path,label,confidence,given_label",),
    ".onnx": (b'"format": "augwise.export"',),
    ".safetensors": (b"augwise.classifier", b"augwise.detector", b"augwise.segmenter"),
}
_MARK_WITHIN = 1 << 16
_NEVER_READ = (".html", ".onnx")


class Outputs:
    """Checks a verb's outputs before any work. Inputs that are no paths, or lists of them, are ignored."""

    def __init__(self, *inputs: object, overwrite: bool = False) -> None:
        lists = [each for given in inputs if isinstance(given, list | tuple) for each in given]
        self._inputs = [Path(each).expanduser() for each in (*inputs, *lists) if isinstance(each, str | os.PathLike)]
        self._overwrite = overwrite
        self._reserved: set[Path] = set()

    def file(self, out: str | os.PathLike[str], option: str, *suffixes: str) -> Path:
        path = Path(out).expanduser()
        if os.path.isdir(path) or path.suffix.lower() not in suffixes:  # noqa: PTH112 (Path's raises on a long name)
            raise InputError(f"{option} {path} must name a file ending in {' or '.join(suffixes)}.")
        require_writable(path.parent, option)
        if path.resolve() in self._reserved:
            raise InputError(f"{path} is named for two outputs. Choose another {option}.")
        self._reserved.add(path.resolve())
        with writing(path):
            if not path.exists():
                return path
        replaceable = _is_marked(path, _REPLACEABLE)
        ours = replaceable or _is_marked(path, _KEPT)
        if any(each.name == "report.html" and is_any_run(each.parent) for each in (path, path.resolve())):
            raise InputError(f"{path} is a run's own report, which would be lost. Choose another {option}.")
        if self._is_input(path, ours):
            raise InputError(f"{path} is among this command's inputs, and would be lost. Choose another {option}.")
        if not (self._overwrite or replaceable):
            whose = "" if ours else ", and augwise did not write it"
            raise InputError(f"{path} exists{whose}. Replace it with --overwrite, or choose another {option}.")
        return path

    def page(self, out: str | os.PathLike[str] | None, option: str = "--report") -> Path | None:
        return None if out is None else self.file(out, option, ".html")

    def _is_input(self, path: Path, ours: bool) -> bool:
        if any(each.is_file() and each.samefile(path) for each in self._inputs):
            return True
        if ours or path.suffix.lower() in _NEVER_READ:
            return False
        folders = [each for each in self._inputs if each.is_dir()]
        linked = [entry for folder in folders for entry in folder.rglob("*") if entry.is_symlink()]
        places = (path.resolve(), path.parent.resolve())
        return any(place.is_relative_to(each.resolve()) for each in folders + linked for place in places)


def bears_mark(suffix: str, start: bytes) -> bool:
    """Whether a file that starts so is one that augwise wrote."""
    return any(mark in start for marks in (_REPLACEABLE, _KEPT) for mark in marks.get(suffix, ()))


def _is_marked(path: Path, by_suffix: dict[str, tuple[bytes, ...]]) -> bool:
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        if not (start := file.read(_MARK_WITHIN)):
            return True  # nothing would be lost
        if path.suffix.lower() == ".npz":
            names = set(zipfile.ZipFile(file).namelist()) - {"range.npy"}  # only deep images have that one
            return names == {f"{name}.npy" for name in EMBEDDING_ARRAYS}
        marks = by_suffix.get(path.suffix.lower(), ())
        if path.suffix.lower() == ".csv":
            return start.startswith(marks)
        file.seek(max(0, path.stat().st_size - _MARK_WITHIN))
        content = start + file.read()
        return any(mark in content for mark in marks)
    return False
