"""Public data sets by name, which torchvision downloads once."""

from __future__ import annotations

import http.client
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from filelock import FileLock

from augwise.data.catalog import Catalog, Origin
from augwise.errors import MissingDataError
from augwise.sources.datasets import catalog_datasets
from augwise.storage.scratch import cache_home, private_folder

_FLAGGED: dict[str, dict[str, Any]] = {"train": {"train": True}, "test": {"train": False}}
_TWO = {"train": {"split": "train"}, "test": {"split": "test"}}
_THREE = _TWO | {"val": {"split": "val"}}
# Each with torchvision's class, its arguments by split, and what it looks for in its folder.
NAMED: dict[str, tuple[str, dict[str, dict[str, Any]], str]] = {
    "cifar10": ("CIFAR10", _FLAGGED, "cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", _FLAGGED, "cifar-100-python.tar.gz"),
    "mnist": ("MNIST", _FLAGGED, "MNIST/raw/ with the four idx files"),
    "fashion-mnist": ("FashionMNIST", _FLAGGED, "FashionMNIST/raw/ with the four idx files"),
    "aircraft": ("FGVCAircraft", _THREE, "fgvc-aircraft-2013b/"),
    "caltech101": ("Caltech101", {"train": {}}, "caltech101/101_ObjectCategories/"),
    "dtd": ("DTD", _THREE, "dtd/dtd/"),
    "eurosat": ("EuroSAT", {"train": {}}, "eurosat/2750/"),
    "flowers102": ("Flowers102", _THREE, "flowers-102/ with jpg/, imagelabels.mat and setid.mat"),
    "food101": ("Food101", _TWO, "food-101/"),
    "pets": ("OxfordIIITPet", {"train": {"split": "trainval"}, "test": {"split": "test"}}, "oxford-iiit-pet/"),
}


def catalog_named(name: str) -> Catalog:
    from torchvision import datasets

    kind, splits, expected = NAMED[name]
    folder = cache_home() / "downloads"
    try:
        private_folder(folder.name)
        # A second process would otherwise take a half-written download for a whole one.
        with FileLock(folder / f".{name}.lock") if os.access(folder, os.W_OK) else nullcontext():
            sets = {split: getattr(datasets, kind)(folder, download=True, **given) for split, given in splits.items()}
    except (OSError, RuntimeError, ImportError, http.client.HTTPException) as error:
        cause = " ".join(str(error).split())[:200]
        raise MissingDataError(
            f"Cannot get {name}: {cause}. Download it on another machine, and put {expected} in {folder}."
        ) from None
    # Where torchvision keeps the labels apart, no image need be opened for them.
    kept = {
        split: next((getattr(each, key) for key in ("targets", "_labels", "y") if hasattr(each, key)), None)
        for split, each in sets.items()
    }
    labels = {split: values for split, values in kept.items() if values is not None}
    catalog = catalog_datasets(name, sets, labels if len(labels) == len(sets) else None)
    return replace(catalog, origin=Origin(name, catalog.ids.__getitem__))
