"""Find the data sets that an experiment names, and cut them to its scale."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.named import NAMED
from augwise.data.sources import open_catalog, source_fingerprint
from augwise.errors import InputError, MissingDataError
from augwise.experiments import mnist_cifar
from augwise.experiments.scales import Scale
from augwise.progress import Progress
from augwise.storage.files import atomic_writer, read_model, write_json, writing
from augwise.views.render import render_clean

_SIDE = 32
_STACKED = (mnist_cifar.AGREEING, mnist_cifar.INDEPENDENT)


class _Fingerprints(BaseModel):
    sets: dict[str, str] = {}


def sources_of(name: str) -> tuple[str, ...]:
    return mnist_cifar.SOURCES if name in _STACKED else (name,)


@dataclass
class DataSets:
    folder: Path  # where the sets that are made here go
    copies: Path | None
    scale: Scale
    progress: Progress
    _ready: dict[str, str] = field(default_factory=dict)

    def source(self, name: str) -> str | None:
        """A local copy, else the name by which it is downloaded, if it has one."""
        places = [self.copies / name, self.copies / f"{name}.npz"] if self.copies else []
        return next((str(place.absolute()) for place in places if place.exists()), name if name in NAMED else None)

    def made(self, name: str) -> Path | None:
        """The file that runs read, unless they read the source itself."""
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
                self._require_unchanged(name, data := str(file or self._required_source(name)))
            self._ready[name] = data
        return self._ready[name]

    def _required_source(self, name: str) -> str:
        if (source := self.source(name)) is None:
            raise MissingDataError(
                f"augwise cannot download {name}. Give --data a folder that holds {name}.npz, or {name}/ with "
                "train/CLASS/ and test/CLASS/ in it."
            )
        return source

    def _open(self, data: str) -> Catalog:
        try:
            return open_catalog(data)
        except MissingDataError as error:
            raise MissingDataError(f"{error} Or give --data a folder that holds {data}/ or {data}.npz.") from None

    def _read(self, name: str) -> ImageSet:
        catalog = self._open(self._required_source(name))
        self.progress.say(f"Reading {name}.")
        images = load_images(catalog, _SIDE, self.progress)
        if images.target is None:
            raise InputError(f"{images.name} has no labels. Give a copy with one folder for each class.")
        return images

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        if name not in _STACKED:
            return cut(self._read(name), dict(self.scale.images or {}))
        digits, vehicles = map(self._read, mnist_cifar.SOURCES)
        side = self.scale.pick(paper=2 * _SIDE, cpu=_SIDE)
        return mnist_cifar.stack(digits, vehicles, name == mnist_cifar.AGREEING, side)

    def _require_unchanged(self, name: str, data: str) -> None:
        path, found = self.folder / "fingerprints.json", source_fingerprint(self._open(data))
        known = read_model(path, "fingerprints", _Fingerprints).sets if path.exists() else {}
        if name not in known:
            write_json(path, "fingerprints", {"sets": known | {name: found}})
        elif known[name] != found:
            raise InputError(
                f"{data} is not the {name} of the results in {self.folder.parent}. Restore it, or choose another --out."
            )


def cut(images: ImageSet, most: dict[str, int]) -> dict[str, np.ndarray]:
    """The classes take turns, in an order that the pixels alone decide, so any copy of a set gives the same images."""
    assert images.target is not None
    arrays, codes = {}, images.target.codes
    for split, candidates in (("train", images.indices("train")), ("test", images.indices("test"))):
        candidates = images.target.among(candidates if len(candidates) else images.indices("val"))
        by_class = candidates[np.lexsort((images.digests[candidates], codes[candidates]))]
        turns = np.arange(len(by_class)) - np.searchsorted(codes[by_class], codes[by_class])
        chosen = by_class[turns.argsort(kind="stable")[: most[split]]]
        pixels = render_clean(images.batch(chosen), _SIDE)
        arrays[f"{split}_images"] = pixels.movedim(1, -1).mul(255).round().byte().numpy()
        arrays[f"{split}_labels"] = np.array(images.target.classes)[codes[chosen]]
    return arrays
