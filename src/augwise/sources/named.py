"""Data sets by name: generated shapes whose three factors are known, and public ones that torchvision downloads."""

from __future__ import annotations

import colorsys
import http.client
import itertools
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from augwise.data.catalog import Catalog, Decoded, Origin
from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import stored
from augwise.errors import MissingDataError
from augwise.progress import Notice
from augwise.sources.arrays import catalog_datasets
from augwise.storage.scratch import cache_home, private_folder

SHAPES = "shapes"
SHAPES_SIDE = 32

# Outlines within the unit circle's square, pointing up. None looks the same after a quarter or half turn.
_OUTLINES = {
    "triangle": [(0, -1), (0.7, 0.85), (-0.7, 0.85)],
    "arrow": [(0, -1), (0.85, 0), (0.28, 0), (0.28, 1), (-0.28, 1), (-0.28, 0), (-0.85, 0)],
    "tee": [(-0.9, -0.85), (0.9, -0.85), (0.9, -0.3), (0.3, -0.3), (0.3, 0.9), (-0.3, 0.9), (-0.3, -0.3), (-0.9, -0.3)],
    "cup": [(-0.8, -0.8), (-0.35, -0.8), (-0.35, 0.3), (0.35, 0.3), (0.35, -0.8), (0.8, -0.8), (0.8, 0.8), (-0.8, 0.8)],
    "dome": [(np.cos(angle), 0.55 - 1.2 * np.sin(angle)) for angle in np.linspace(0, np.pi, 12)],
    "chevron": [(0, -0.85), (1, 0.3), (0.6, 0.75), (0, 0), (-0.6, 0.75), (-1, 0.3)],
}  # fmt: skip
_HUES = {"red": 0.0, "yellow": 0.15, "green": 0.35, "blue": 0.6}
_QUARTER_TURNS = {"up": 0, "right": 1, "down": 2, "left": 3}
_REPEATS = {"train": 50, "test": 10}
_OVERSAMPLING = 4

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


def catalog_shapes() -> Catalog:
    combinations = list(itertools.product(_OUTLINES, _HUES, _QUARTER_TURNS))
    splits = [split for split, repeats in _REPEATS.items() for _ in range(repeats * len(combinations))]
    factors = combinations * sum(_REPEATS.values())

    def decode(index: int, image_size: int, choices: ReadChoices) -> Decoded:
        return stored(_draw(*factors[index], np.random.RandomState(index)), image_size)  # a frozen generator

    return Catalog(
        name=SHAPES,
        ids=[f"{split}/{index}" for index, split in enumerate(splits)],
        splits=splits,
        columns={
            column: [row[position] for row in factors]
            for position, column in enumerate(("shape", "colour", "orientation"))
        },
        decoder=decode,
        layout="generated images",
        notices=[
            Notice(
                "generated-images",
                "The 'shapes' images are generated, not real: their scores say nothing about your data.",
            )
        ],
    )


def _draw(shape: str, colour: str, orientation: str, random: np.random.RandomState) -> np.ndarray:
    """Place, size, tilt, shade, background and noise vary at random."""
    angle = _QUARTER_TURNS[orientation] * np.pi / 2 + random.uniform(-0.25, 0.25)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array(_OUTLINES[shape]) @ turn * random.uniform(0.24, 0.36) + random.uniform(0.38, 0.62, 2)
    canvas = Image.new("L", (SHAPES_SIDE * _OVERSAMPLING,) * 2)
    ImageDraw.Draw(canvas).polygon((corners * canvas.width).ravel().tolist(), fill=255)
    coverage = np.asarray(canvas.reduce(_OVERSAMPLING))[..., None] / 255

    hue = (_HUES[colour] + random.uniform(-0.03, 0.03)) % 1
    paint = np.array(colorsys.hsv_to_rgb(hue, random.uniform(0.45, 0.75), random.uniform(0.75, 1.0)))
    background = random.uniform(0.05, 0.3) + random.uniform(-0.03, 0.03, 3)
    image = coverage * paint + (1 - coverage) * background + random.normal(0, 0.02, (SHAPES_SIDE, SHAPES_SIDE, 1))
    return np.rint(image.clip(0, 1) * 255).astype(np.uint8)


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
