"""Embeddings as a file for other programs."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.storage.files import FORMAT_VERSIONS, atomic_writer
from augwise.storage.tables import path_cell, write_csv


def write_embeddings(path: Path, images: ImageSet, features: np.ndarray) -> None:
    if path.suffix.lower() == ".csv":
        header = ["path", *(f"e{index}" for index in range(features.shape[1]))]
        write_csv(path, header, ([path_cell(name), *row] for name, row in zip(images.ids, features, strict=True)))
        return
    with atomic_writer(path) as file:
        np.savez(
            file,
            embeddings=features,
            paths=np.array(images.ids),
            labels=np.array([(images.target and images.target.name(index)) or "" for index in range(len(images))]),
            splits=images.splits,
            format_version=FORMAT_VERSIONS["embeddings"],
        )
