"""Images of dots to count, with a table of their counts and one of grades in words."""

import csv
from pathlib import Path

import numpy as np
from support import save_image

GRADES = ("none", "mild", "moderate", "severe")


def write_dots(root, count=90, seed=0, background=40):
    """Returns each image's count by its name."""
    random, counts = np.random.default_rng(seed), {}
    for index in range(count):
        counts[name := f"{index:03}.png"] = dots = int(random.integers(0, 40))
        cells = np.isin(np.arange(64), random.permutation(64)[:dots]).reshape(8, 8)
        image = np.kron(cells, np.ones((2, 2)))[..., None] * [150, 90, 20] + background
        save_image(root / name, (image + random.integers(0, 10, (16, 16, 3))).astype(np.uint8))
    return counts


def write_table(path, column, cells):
    path.write_text(f"path,{column}\n" + "".join(f"{name},{cell}\n" for name, cell in cells.items()))
    return path


def rows_of(path):
    return {row["path"]: row for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines())}
