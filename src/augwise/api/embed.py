from __future__ import annotations

import csv
import io
import os
from typing import IO

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.data.sources import Data, LabelsOption, open_catalog
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.probing import Heads, Model, as_encoder, images_for
from augwise.storage.files import FORMAT_VERSIONS, atomic_writer
from augwise.storage.outputs import Outputs
from augwise.storage.tables import path_cell


class EmbedResult(Result):
    out: str
    images: int
    dim: int


def embed(
    model: Model,
    data: Data,
    out: str | os.PathLike[str],
    *,
    heads: Heads = None,
    size: int | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> EmbedResult:
    """Write one embedding per image of `data` to a .npz or .csv file."""
    path = Outputs(model, data, labels, overwrite=overwrite).file(out, "--out", ".npz", ".csv")
    machine, progress, catalog = (
        Machine.choose(device),
        Progress(quiet),
        open_catalog(data, labels, target, group, strict),
    )
    encoder = as_encoder(model, heads, size)
    images = images_for(encoder.spec, catalog, progress)
    features = Embedder.of(encoder, images, machine, progress).features.numpy()
    with atomic_writer(path) as file:
        (_write_npz if path.suffix.lower() == ".npz" else _write_csv)(file, images, features)
    return EmbedResult(out=str(path), images=len(images), dim=encoder.dim, notices=progress.notices)


def _label_names(images: ImageSet) -> list[str]:
    return [(images.target and images.target.name(index)) or "" for index in range(len(images))]


def _write_npz(file: IO[bytes], images: ImageSet, features: np.ndarray) -> None:
    np.savez(
        file,
        embeddings=features,
        paths=np.array(images.ids),
        labels=np.array(_label_names(images)),
        splits=images.splits,
        format_version=FORMAT_VERSIONS["embeddings"],
    )


def _write_csv(file: IO[bytes], images: ImageSet, features: np.ndarray) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(["path", *(f"e{index}" for index in range(features.shape[1]))])
    for path, row in zip(images.ids, features, strict=True):
        writer.writerow([path_cell(path), *row])
    text.detach()
