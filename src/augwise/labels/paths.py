"""Find the image that a table's cell names: by its path, a longer or shorter one, or a bare name."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from augwise.data.decode import IMAGE_SUFFIXES

# What Label Studio puts before the name of a file that was uploaded, or that it serves from a folder.
_UPLOADED = re.compile(r".*upload/(?:\d+/)?[0-9a-f]{8}-(.+)")
_SERVED = re.compile(r".*local-files/\?d=(.+)|\w+://([^?]+)(?:\?.*)?")


def looks_like_a_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _parts(path: str) -> list[str]:
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if looks_like_a_file(name) else name


def _key(path: str) -> str:
    """Spreadsheets drop the zeros that lead a number."""
    return _folded(_stem(path.replace("\\", "/").rpartition("/")[2])).lstrip("0")


def _folded(name: str) -> str:
    """Cells are trimmed, and an editor may change the ending of a line within one."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _local(cell: str) -> str:
    """The path within a URL."""
    return unquote(link[1] or link[2]) if (link := _SERVED.fullmatch(cell)) else cell


def _as_uploaded(path: str) -> str:
    """An upload keeps only the letters, digits, dots and dashes of a name, with underscores for spaces."""
    return re.sub(r"[^-\w.]", "", _parts(path)[-1].replace(" ", "_"))


class Matcher:
    def __init__(self, ids: Sequence[str], cells: Iterable[str]) -> None:
        """Only the images that one of `cells` could name are indexed."""
        cells = set(cells)
        self._ids = ids
        wanted = {_key(each) for cell in cells for each in {cell, _local(cell)}}
        self._uploads: dict[str, list[int]] = defaultdict(list)
        if any(map(_UPLOADED.fullmatch, cells)):
            for index, path in enumerate(ids):
                self._uploads[_as_uploaded(path)].append(index)
        self._whole: dict[str, int] = {}
        self._endings: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(ids):
            if (key := _key(path)) in wanted:
                parts = _parts(path)
                self._whole["/".join(parts)] = index
                for first in range(len(parts)):
                    self._endings["/".join(parts[first:])].append(index)
                    self._loose["/".join([*map(_folded, parts[first:-1]), key])].append(index)

    def find(self, cell: str) -> list[int]:
        """The images that fit best: none, one, or several if the cell is ambiguous."""
        if upload := _UPLOADED.fullmatch(cell):
            with_prefix = self._uploads.get(_as_uploaded(unquote(cell)))
            return with_prefix or self._uploads.get(_as_uploaded(unquote(upload[1])), [])
        found = self._find_path(cell)
        if not found and _local(cell) != cell:
            return self._find_path(_local(cell))
        return found

    def _find_path(self, cell: str) -> list[int]:
        parts = _parts(cell)
        if not parts:
            return []
        exact = "/".join(parts)
        if exact in self._whole:
            return [self._whole[exact]]
        if exact in self._endings:
            return self._endings[exact]
        loose = "/".join([*map(_folded, parts[:-1]), _key(cell)])
        if loose in self._loose:
            return self._loose[loose]
        for first in range(1, len(parts)):
            ending = "/".join(parts[first:])
            if ending in self._whole:
                return [self._whole[ending]]
        return []

    def folders_above(self, cell: str) -> tuple[str, ...]:
        """If the cell's path is longer than its image's: the folders that it names first."""
        found = [] if _UPLOADED.fullmatch(cell) else self.find(cell)
        if not found:
            return ()
        parts = _parts(_local(cell))
        extra = len(parts) - len(_parts(self._ids[found[0]]))
        return tuple(parts[: max(extra, 0)])
