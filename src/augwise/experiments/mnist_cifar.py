"""MNIST-CIFAR: a digit, which is easy to learn and may mislead, above the vehicle that gives the label."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.functional import interpolate

from augwise.data.imageset import ImageSet
from augwise.errors import InputError
from augwise.views.draw import hashed_uniform
from augwise.views.render import as_bytes, render_clean

AGREEING = "mnist-cifar-agreeing"
INDEPENDENT = "mnist-cifar"
SOURCES = ("mnist", "cifar10")
_DIGITS = ("0", "1")
_VEHICLES = ("automobile", "truck")


def stack(digits: ImageSet, vehicles: ImageSet, agreeing: bool, side: int) -> dict[str, np.ndarray]:
    """The arrays of a .npz file. Encoders take squares, so the 64 x 32 pixels are resized to `side`."""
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
