"""Find the image that a table's cell names: by its path, a longer or shorter one, or a bare name."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from augwise.data.decode import IMAGE_SUFFIXES

_SUFFIXES = tuple(IMAGE_SUFFIXES)


def looks_like_a_file(cell: str) -> bool:
    return cell.lower().endswith(_SUFFIXES)


def _parts(path: str) -> list[str]:
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if looks_like_a_file(name) else name


def _key(path: str) -> str:
    """Spreadsheets drop the zeros that lead a number."""
    stem = _stem(path.replace("\\", "/").rpartition("/")[2])
    return unicodedata.normalize("NFC", stem).casefold().lstrip("0")


class Matcher:
    def __init__(self, ids: Sequence[str], cells: Iterable[str]) -> None:
        """Only the images that one of `cells` could name are indexed."""
        self._ids, wanted = ids, set(map(_key, cells))
        self._whole: dict[str, int] = {}
        self._endings: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(ids):
            if (key := _key(path)) in wanted:
                parts = _parts(path)
                self._whole["/".join(parts)] = index
                for first in range(len(parts)):
                    self._endings["/".join(parts[first:])].append(index)
                    self._loose["/".join([*parts[first:-1], key]).casefold()].append(index)

    def find(self, cell: str) -> list[int]:
        """The images that fit best: none, one, or several if the cell is ambiguous."""
        if not (parts := _parts(cell)):
            return []
        if (exact := "/".join(parts)) in self._whole:
            return [self._whole[exact]]
        if exact in self._endings:
            return self._endings[exact]
        loose = [*(part.casefold() for part in parts[:-1]), _key(cell)]
        if "/".join(loose) in self._loose:
            return self._loose["/".join(loose)]
        longer = ("/".join(parts[first:]) for first in range(1, len(parts)))
        return next(([self._whole[ending]] for ending in longer if ending in self._whole), [])

    def folder_above(self, cell: str) -> str | None:
        """If the cell's path is longer than its image's: the folder at which the image's starts."""
        parts, found = _parts(cell), self.find(cell)
        extra = len(parts) - len(_parts(self._ids[found[0]])) if found else 0
        return parts[extra - 1].casefold() if extra > 0 else None
