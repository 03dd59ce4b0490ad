"""The steps that `train`, `evaluate` and `embed` share, so that they cannot disagree."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.splits import probe_split
from augwise.errors import AugwiseError
from augwise.evaluation.features import extract
from augwise.evaluation.scores import Accuracy, ColumnScores, score_column
from augwise.models.encoder import Encoder, EncoderSpec, load
from augwise.models.statistics import measure_batch_norm, untrained_encoder
from augwise.progress import Progress
from augwise.training.machine import Machine
from augwise.workflows.result import Result

Model = str | os.PathLike[str] | Encoder


class ScoredResult(Result):
    """`knn`, `linear` and `untrained` repeat the scores of the first column, the target."""

    knn: float | None = None
    linear: float | None = None
    untrained: Accuracy | None = None
    columns: dict[str, ColumnScores]

    @staticmethod
    def score_fields(columns: dict[str, ColumnScores]) -> dict[str, Any]:
        target = next(iter(columns.values()), None)
        repeated = target.model_dump(include={"untrained", *Accuracy.model_fields}) if target else {}
        return {"columns": columns, **repeated}


def as_encoder(model: Model) -> Encoder:
    return model if isinstance(model, Encoder) else load(model)


def images_for(spec: EncoderSpec, catalog: Catalog, strict: bool, progress: Progress) -> ImageSet:
    """Decoded as the encoder's training images were."""
    return load_images(catalog, spec.stored_side, progress, strict, spec.channels, spec.value_range)


def embeddings(
    encoder: Encoder, images: ImageSet, machine: Machine, progress: Progress, label: str = "Embedding"
) -> Tensor:
    with progress.task(label, len(images)) as advance:
        features = extract(encoder, images, machine, advance)
    if not features.isfinite().all():
        raise AugwiseError("The encoder gives embeddings that are not finite. Train it again with a lower --lr.")
    return features


def score(
    spec: EncoderSpec,
    images: ImageSet,
    features: Tensor,
    protocols: Sequence[str],
    k: int,
    machine: Machine,
    progress: Progress,
) -> dict[str, ColumnScores]:
    """Every label column that can be scored, or none if the target cannot."""
    splits = {name: probe_split(images, labels) for name, labels in images.columns.items()}
    if next(iter(splits.values()), None) is None:
        return {}
    # With its BatchNorm statistics measured, the untrained network is a fair baseline, not a broken one.
    twin = untrained_encoder(spec, images)
    measure_batch_norm(twin, images, machine.device)
    untrained = embeddings(twin, images, machine, progress, "Embedding untrained")
    columns = {}
    with progress.task("Probing", len(splits)) as advance:
        for name, split in splits.items():
            if split is not None:
                columns[name] = score_column(features, untrained, images.columns[name], split, protocols, k)
                if "knn" in protocols and columns[name].k < k:
                    progress.notice(f"k is {columns[name].k}, not {k}: only so many training images have a label.")
            advance()
    return columns
