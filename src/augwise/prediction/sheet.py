"""The predictions as a CSV file, in which users' names stay text."""

from __future__ import annotations

import csv
import io
from pathlib import Path

from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.storage.files import atomic_writer
from augwise.storage.tables import path_cell, text_cell


def write_sheet(
    path: Path, images: ImageSet, probabilities: Tensor, classes: list[str], picks: list[int], doubted: set[int]
) -> None:
    places = {index: place for place, index in enumerate(picks, start=1)}
    with atomic_writer(path) as file:
        writer = csv.writer(text := io.TextIOWrapper(file, encoding="utf-8", newline=""))
        header = ["path", "label", "confidence", "given_label", "likely_wrong", "label_next"]
        writer.writerow(header + [f"p_{name}" for name in classes])
        for index, row in enumerate(probabilities.numpy()):
            given = (images.target and images.target.name(index)) or ""
            said = [path_cell(images.ids[index]), text_cell(classes[row.argmax()]), f"{row.max():.6f}"]
            review = [text_cell(given), "yes" * (index in doubted), places.get(index, "")]
            writer.writerow([*said, *review, *(f"{share:.6f}" for share in row)])
        text.detach()
