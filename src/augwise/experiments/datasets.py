"""Find or make the data sets that an experiment names, and cut them to its scale."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from pydantic import BaseModel
from torch.nn.functional import interpolate

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.errors import InputError, MissingDataError
from augwise.experiments.design import Scale
from augwise.progress import Progress
from augwise.sources import open_catalog, source_fingerprint
from augwise.sources.named import NAMED
from augwise.storage.files import atomic_writer, read_model, write_json, writing
from augwise.views.draw import hashed_uniform
from augwise.views.render import as_bytes, render_clean

_SIDE = 32
# A pretrained model is adapted to the first and tried on the others. They keep their size at every scale.
BLOOD = "blood"
OTHER_LABS = ("other-labs/bccd", "other-labs/jtsc")
_TO_BRING = {
    "flowers": "TensorFlow's flower photos",
    "cars": "Stanford Cars",
    BLOOD: "the blood cells of Acevedo et al.",
}
# MNIST-CIFAR, with a digit that agrees with the class and with one that does not.
AGREEING = "mnist-cifar-agreeing"
INDEPENDENT = "mnist-cifar"
_STACKED = (AGREEING, INDEPENDENT)
_STACKED_SOURCES = ("mnist", "cifar10")
_DIGITS = ("0", "1")
_VEHICLES = ("automobile", "truck")


class _Fingerprints(BaseModel):
    sets: dict[str, str] = {}


def sources_of(name: str) -> tuple[str, ...]:
    return _STACKED_SOURCES if name in _STACKED else (name,)


@dataclass
class DataSets:
    folder: Path  # where the sets that are made here go
    copies: Path | None
    scale: Scale
    progress: Progress
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # of the sets that are ready, by split
    _ready: dict[str, str] = field(default_factory=dict)

    def source(self, name: str) -> str | None:
        """A local copy, else the name by which it is downloaded, if it has one."""
        places = [self.copies / name, self.copies / f"{name}.npz"] if self.copies else []
        return next((str(place.absolute()) for place in places if place.exists()), name if name in NAMED else None)

    def made(self, name: str) -> Path | None:
        """The file that runs read, unless they read the source itself."""
        if name == BLOOD or name in OTHER_LABS:
            return None
        return self.folder / f"{name}.npz" if self.scale.images or name in _STACKED else None

    def ready(self, name: str) -> str:
        """DATA for `train`. It is made if need be, and is the same as for the results that are already stored."""
        if name not in self._ready:
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                if (file := self.made(name)) and not file.exists():
                    arrays = self._arrays(name)
                    with atomic_writer(file) as handle:
                        np.savez(handle, allow_pickle=False, **arrays)
                catalog = self._open(data := str(file or self._required_source(name)))
                self._require_unchanged(name, catalog)
            self.sizes[name] = dict(Counter(catalog.splits))
            self._ready[name] = data
        return self._ready[name]

    def _required_source(self, name: str) -> str:
        if (source := self.source(name)) is None:
            raise MissingDataError(
                f"augwise cannot download {_TO_BRING.get(name, name)}. Give --data a folder that holds {name}.npz, "
                f"or {name}/ with train/CLASS/ and test/CLASS/ in it."
            )
        return source

    def _open(self, data: str) -> Catalog:
        try:
            catalog = open_catalog(data)
        except MissingDataError as error:
            raise MissingDataError(f"{error} Or give --data a folder that holds {data}/ or {data}.npz.") from None
        if not catalog.columns:
            raise InputError(f"{catalog.name} has no labels. Give a copy with one folder for each class.")
        return catalog

    def _read(self, name: str) -> ImageSet:
        catalog = self._open(self._required_source(name))
        self.progress.say(f"Reading {name}.")
        return load_images(catalog, _SIDE, self.progress)

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        if name not in _STACKED:
            return cut(self._read(name), dict(self.scale.images or {}))
        digits, vehicles = map(self._read, _STACKED_SOURCES)
        side = self.scale.pick(paper=2 * _SIDE, cpu=_SIDE)
        return stack(digits, vehicles, name == AGREEING, side)

    def _require_unchanged(self, name: str, catalog: Catalog) -> None:
        path, found = self.folder / "fingerprints.json", source_fingerprint(catalog)
        known = read_model(path, "fingerprints", _Fingerprints).sets if path.exists() else {}
        if name not in known:
            write_json(path, "fingerprints", {"sets": known | {name: found}})
        elif known[name] != found:
            raise InputError(
                f"{catalog.name} is not the {name} that {self.folder.parent} was begun with. "
                "Give that copy, or choose another --out."
            )


def cut(images: ImageSet, most: dict[str, int]) -> dict[str, np.ndarray]:
    """The classes take turns, in an order that the pixels alone decide, whatever the files are called."""
    assert images.target is not None
    arrays, codes = {}, images.target.codes
    scored = "test" if "test" in images.splits else "val"
    for split, source in (("train", "train"), ("test", scored)):
        # A published split is taken whole, even where it repeats a training image.
        candidates = images.target.among(np.flatnonzero(images.splits == source))
        chosen = in_turns(candidates[images.digests[candidates].argsort(kind="stable")], codes)[: most[split]]
        arrays[f"{split}_images"] = as_bytes(render_clean(images.batch(chosen), _SIDE))
        arrays[f"{split}_labels"] = np.array(images.target.classes)[codes[chosen]]
    return arrays


def in_turns(rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The first of each class, then the second of each, and so on."""
    by_class = rows[codes[rows].argsort(kind="stable")]
    turns = np.arange(len(by_class)) - np.searchsorted(codes[by_class], codes[by_class])
    return by_class[turns.argsort(kind="stable")]


def stack(digits: ImageSet, vehicles: ImageSet, agreeing: bool, side: int) -> dict[str, np.ndarray]:
    """The arrays of MNIST-CIFAR: a digit, which is easy to learn and may mislead, above the vehicle that is the class.

    Encoders take squares, so the 64 x 32 pixels are resized to `side`.
    """
    arrays = {}
    for split in ("train", "test"):
        chosen = [_members(vehicles, split, name) for name in _VEHICLES]
        labels = np.repeat([0, 1], list(map(len, chosen)))
        coins, picks = hashed_uniform(f"mnist-cifar/{split}", np.arange(2 * len(labels))).reshape(2, -1)
        pools = [_members(digits, split, name) for name in _DIGITS]
        zeros, ones = (pool[(picks * len(pool)).astype(int)] for pool in pools)
        above = render_clean(digits.batch(np.where(labels if agreeing else coins < 0.5, ones, zeros)), 32)
        below = render_clean(vehicles.batch(np.concatenate(chosen)), 32)
        square = interpolate(torch.cat([above.expand_as(below), below], dim=2), side, mode="bilinear", antialias=True)
        arrays[f"{split}_images"] = as_bytes(square)
        arrays[f"{split}_labels"] = np.array(_VEHICLES)[labels]
    return arrays


def _members(images: ImageSet, split: str, name: str) -> np.ndarray:
    """In an order that the pixels alone decide. torchvision calls a digit "0 - zero"."""
    target = images.target
    candidates = np.flatnonzero(images.splits == split)
    found = candidates[[bool(target and (target.name(int(i)) or "").split(" ")[0] == name) for i in candidates]]
    if not len(found):
        raise InputError(
            f"{images.name} has no {split} images of the class '{name}'. Give a copy with its class names."
        )
    return found[images.digests[found].argsort(kind="stable")]
