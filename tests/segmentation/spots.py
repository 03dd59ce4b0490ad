"""Pictures of a green disc with red spots on gray, whose masks are known."""

import csv
from pathlib import Path

import numpy as np
from support import save_image

COLOURS = np.array([(150, 150, 150), (60, 130, 50), (170, 70, 40)])


def spotted(seed, height=56, width=84):
    """An image, and its mask of 0, 1 and 2. It has from one to three spots."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    y, x = np.array([height, width]) / 2 + random.uniform(-3, 3, 2)
    mask = (np.hypot((rows - y) / 20, (columns - x) / 34) < 1).astype(np.uint8)
    for offset in (0, -18, 18)[: 1 + seed % 3]:
        mask[np.hypot(rows - y, columns - x - offset) < random.uniform(4, 6)] = 2
    image = COLOURS[mask] * random.uniform(0.9, 1.1) + random.normal(0, 6, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def as_strokes(mask):
    """Up to 60 pixels of each class, whatever its area."""
    strokes = np.full(mask.shape, 255, np.uint8)
    for value in np.unique(mask):
        strokes.flat[np.random.default_rng(0).permutation(np.flatnonzero(mask == value))[:60]] = value
    return strokes


def write_spots(root, count=12, marked=3, form=lambda mask: mask, first=0):
    for seed in range(first, first + count):
        image, mask = spotted(seed)
        save_image(root / "images" / f"{seed}.png", image)
        if seed < first + marked:
            save_image(root / "masks" / f"{seed}.png", form(mask))
    return root / "images", root / "masks"


def rows_of(table):
    return list(csv.DictReader(Path(table).read_text(encoding="utf-8").splitlines()))
