"""The folder of masks that is painted into. The files are the truth: whatever changes them is followed."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from augwise.data.catalog import Catalog, UnreadableError
from augwise.errors import AugwiseError, InputError, listing
from augwise.labels.text import text_of
from augwise.report.maps import path_below
from augwise.segmentation.marks import mask_paths
from augwise.segmentation.masks import (
    MOST_CLASSES,
    NAMES_FILE,
    UNMARKED,
    Ink,
    Legend,
    names_in,
    read_drawing,
    read_mask,
    write_mask,
)
from augwise.storage.files import write_bytes, writing

_COLOURS_FILE = "labelmap.txt"
_SMALLEST_SIDE = 8  # decoding to any size tells an image's own

Stamp = tuple[int, int, int]  # of a file: it changes when the file does


class MaskFolder:
    """Hold the `lock` from `refresh` until a change is written."""

    def __init__(self, root: Path, catalog: Catalog) -> None:
        self.root = root
        self.catalog = catalog
        self.lock = threading.RLock()
        self.legend = Legend.named([])
        self.files: dict[str, Path] = {}  # by image
        self.shape_of = lru_cache(maxsize=None)(self._shape_of)
        self._index_of = {image: index for index, image in enumerate(catalog.ids)}
        self._numbering = 0  # it rises whenever a class gets another number
        self._stamps: dict[Path, Stamp] = {}
        self._inks: dict[Path, tuple[Stamp, Sequence[Ink]]] = {}
        self._begun: set[Path] = set()  # the files that were made since the start
        self._latest: tuple[object, np.ndarray] | None = None  # a stroke then need not read a large mask again
        self.refresh()

    @property
    def revision(self) -> str:
        return hashlib.sha256(ascii(sorted(self._stamps.items())).encode()).hexdigest()[:16]

    def stamp_of(self, image: str) -> tuple[object, ...] | None:
        """It changes with the image's mask, and with what the mask's numbers mean. None if it has none."""
        file = self.files.get(image)
        return None if file is None else (file, self._stamps[file], self._numbering)

    def latest_first(self) -> list[str]:
        """The images that have a mask."""
        return sorted(self.files, key=lambda image: self._stamps[self.files[image]], reverse=True)

    def refresh(self) -> None:
        """Follow the disk. After an error nothing has changed."""
        if self._stamps and not self.root.is_dir():
            raise InputError(f"{self.root} has been moved or deleted. Put it back, and your strokes will be saved.")
        try:
            stamps = {path: _stamp(path) for path in self.root.rglob("[!.]*") if path.is_file()}
        except OSError as error:
            raise AugwiseError(f"Cannot read {self.root}: {error.strerror}. Check its permissions.") from None
        if stamps == self._stamps:
            return
        files = self.files if stamps.keys() == self._stamps.keys() else mask_paths(self.root, self.catalog)
        inks = {}
        for file in files.values():
            known = self._inks.get(file)
            inks[file] = known if known and known[0] == stamps[file] else (stamps[file], read_drawing(file).inks)
        legend = _legend({ink for _, own in inks.values() for ink in own}, names_in(self.root))
        self._numbering += legend.names[: len(self.legend.names)] != self.legend.names
        self.legend, self.files, self._stamps, self._inks = legend, files, stamps, inks

    def _shape_of(self, image: str) -> tuple[int, int]:
        if image not in self._index_of:
            raise InputError(f"{image} is not among the images.")
        try:
            return self.catalog.decode(self._index_of[image], _SMALLEST_SIDE).native_shape
        except UnreadableError as error:
            raise InputError(f"{image} cannot be read: {error}. Go on to the next image.") from None

    def mask(self, image: str) -> np.ndarray:
        """In the legend's numbers. Do not change it in place."""
        height, width = self.shape_of(image)
        if (stamp := self.stamp_of(image)) is None:
            return np.full((height, width), UNMARKED, np.uint8)
        if self._latest is None or self._latest[0] != stamp:
            self._latest = stamp, read_mask(self.files[image], self.legend)
        mask = self._latest[1]
        if mask.shape != (height, width):
            raise InputError(
                f"The mask {self.files[image]} is {mask.shape[1]} x {len(mask)} px, and {image} is "
                f"{width} x {height} px when upright. Save the mask at its image's size."
            )
        return mask

    def require_paintable(self, image: str) -> None:
        if image in self.files and self.files[image].suffix.lower() != ".png":
            raise InputError(f"{self.files[image].name} is learnt from, but only a PNG can be painted on.")

    def write(self, image: str, mask: np.ndarray) -> None:
        """A mask with nothing marked is no file. One that was there at the start is first copied, once."""
        self.require_paintable(image)
        file = self.files.get(image) or self._new_file(image)
        original = file.with_name(f".{file.name}.original")
        with writing(file):
            if image not in self.files:
                self._begun.add(file)
            elif file not in self._begun and not original.exists():
                write_bytes(original, file.read_bytes())
            if (mask == UNMARKED).all():
                file.unlink()
                self.refresh()
                return
            write_mask(file, mask, self.legend)
            self._stamps[file] = _stamp(file)
        self.files[image] = file
        self._inks[file] = self._stamps[file], _inks_of(self.legend)
        self._latest = self.stamp_of(image), mask

    def _new_file(self, image: str) -> Path:
        """Named as briefly as tells it from the others."""
        paths = [PurePosixPath(each) for each in self.catalog.ids]
        own = PurePosixPath(image)
        name = image
        if Counter(str(each.with_suffix("")).casefold() for each in paths)[str(own.with_suffix("")).casefold()] == 1:
            name = str(own.with_suffix(""))
        if sum(each.stem.casefold() == own.stem.casefold() for each in paths) == 1:
            name = own.stem
        file = path_below(self.root, f"{name}.png")
        if os.path.lexists(file):
            raise InputError(f"{file} is in the way of the mask of {image}. Rename it.")
        return file

    def start_with(self, names: Sequence[str]) -> None:
        """If the masks' classes have no names, the first of these are taken for them."""
        keys = _keys(self.legend)
        if keys and keys == self.legend.names and len(names) >= len(keys) and not set(names) & set(keys):
            self._name(dict(zip(keys, map(_checked, names), strict=False)))
        for name in names:
            self.add_class(name)

    def add_class(self, name: str) -> None:
        legend = self.legend
        if (name := _checked(name)) in legend.names:
            return
        if len(legend.names) >= MOST_CLASSES:
            raise InputError(f"Masks can have at most {MOST_CLASSES} classes.")
        if legend.form == "colour":
            usual = Legend.named([""] * MOST_CLASSES).colours
            self._name({next(colour for colour in usual if colour not in legend.colours)[1:]: name})
        elif UNMARKED in legend.values:
            raise InputError(
                f"The masks are black and white, so they have only the classes {listing(legend.names)}. "
                "Number them 0 and 1 to add another."
            )
        else:
            first = 1 if legend.values else 0  # others take 0 for the background
            self._name({str(min(set(range(first, UNMARKED)) - set(legend.values))): name})

    def _name(self, names: dict[str, str]) -> None:
        """By their keys, in the file that `segment` reads them from."""
        file = self.root / (_COLOURS_FILE if self.legend.form == "colour" else NAMES_FILE)
        lines = text_of(file).splitlines() if file.is_file() else []
        for key, name in names.items():
            if self.legend.form == "colour":
                lines.append(f"{name}:{','.join(map(str, bytes.fromhex(key)))}::")
            else:
                lines += [""] * (int(key) + 1 - len(lines))
                lines[int(key)] = name
        write_bytes(file, "".join(f"{line}\n" for line in lines).encode())
        self.refresh()


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_mtime_ns, status.st_size, status.st_ino


def _checked(name: str) -> str:
    if not (name := " ".join(name.split())) or ":" in name or not name.isprintable():
        raise InputError("A class needs a name, in printable letters and without a colon.")
    return name


def _keys(legend: Legend) -> list[str]:
    return [ink.key(legend.form) for ink in _inks_of(legend)]


def _inks_of(legend: Legend) -> list[Ink]:
    return [
        Ink(None if legend.form == "colour" else value, None if legend.form == "index" else colour)
        for value, colour in zip(legend.values, legend.colours, strict=True)
    ]


def _legend(inks: set[Ink], names: dict[str, str]) -> Legend:
    """As `segment` reads the masks, with the classes that are named and not yet painted."""
    found = Legend.of(inks, names=names)
    if UNMARKED in found.values and found.form != "colour":  # any third value would turn white into "not marked"
        return found
    keys = [key for key, name in names.items() if name]
    if found.form == "colour":
        return Legend.of(inks | {Ink(colour=key) for key in keys if key.startswith("#")}, names=names)
    legend = Legend.of(inks | {Ink(int(key)) for key in keys if key.isdecimal()}, names=names)
    return legend if inks else legend.model_copy(update={"form": "palette"})
