from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from augwise.data.choices import ReadOption
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.embeddings.embedder import Embedder, embedding_early
from augwise.models.registry import Heads, ModelLike, deferred_encoder
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.launch import share_embedding
from augwise.runs.own_data import stored_reading
from augwise.sources import Data, LabelsOption, open_catalog
from augwise.storage.files import FORMAT_VERSIONS, atomic_writer
from augwise.storage.outputs import Outputs
from augwise.storage.tables import path_cell, write_csv


class EmbedResult(Result):
    out: str
    images: int
    dim: int


@documented
def embed(
    model: ModelLike,
    data: Data,
    out: str | os.PathLike[str],
    *,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    device: str | None = None,
    devices: int = 1,
    precision: str | None = None,
    quiet: bool = False,
) -> EmbedResult:
    """Write one embedding per image of `data` to a .npz or .csv file.

    Parameters
    ----------
    out : str or path
        A .npz file, which gets `embeddings`, `paths`, `labels`, `splits` and any `range` of values, or a .csv file.

    Returns
    -------
    EmbedResult
        The file `out`, the number of `images`, and the length `dim` of an embedding.

    Examples
    --------
    >>> result = augwise.embed("runs/first", "images/", "embeddings.npz")
    >>> embeddings = np.load(result.out)["embeddings"]
    """
    if devices != 1:
        return share_embedding(embed, locals())
    path = Outputs(model, data, labels, overwrite=overwrite).file(out, "--out", ".npz", ".csv")
    machine = Machine.for_embedding(device, precision)
    progress = Progress(quiet)
    catalog = open_catalog(data, labels, target, group, strict, read, like=stored_reading(model), progress=progress)
    encoder = deferred_encoder(model, heads, size, frame, catalog, progress)
    like = replace(encoder.spec.conversion, white="usual")  # nothing here keeps a measured range for the next call
    early = embedding_early(encoder, machine)
    images = load_images(catalog, encoder.spec.stored_side, progress, like=like, embedding=True, early=early)
    features = Embedder.of(encoder, images, machine, progress).features.numpy()
    _write(path, images, features)
    return EmbedResult(out=str(path), images=len(images), dim=encoder.dim, notices=progress.notices)


def _write(path: Path, images: ImageSet, features: np.ndarray) -> None:
    if path.suffix.lower() == ".csv":
        header = ["path", *(f"e{index}" for index in range(features.shape[1]))]
        write_csv(path, header, ([path_cell(name), *row] for name, row in zip(images.ids, features, strict=True)))
        return
    of_deep_images: dict[str, Any] = {"range": str(images.value_range)} if images.value_range else {}
    with atomic_writer(path) as file:
        np.savez(
            file,
            embeddings=features,
            paths=np.array(images.ids),
            labels=np.array([(images.target and images.target.name(index)) or "" for index in range(len(images))]),
            splits=images.splits,
            format_version=FORMAT_VERSIONS["embeddings"],
            **of_deep_images,
        )
