"""What the verbs that take a MODEL share, so that they cannot disagree."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.evaluation.scores import Accuracy, ColumnScores
from augwise.models.encoder import Encoder, EncoderSpec, load
from augwise.progress import Progress
from augwise.result import Result

Model = str | os.PathLike[str] | Encoder
Heads = str | Sequence[str] | None


class ScoredResult(Result, Accuracy):
    """`knn`, `linear` and the like, and `untrained`, repeat the scores of the first column, the target."""

    untrained: Accuracy | None = None
    columns: dict[str, ColumnScores]

    @staticmethod
    def score_fields(columns: dict[str, ColumnScores]) -> dict[str, Any]:
        target = next(iter(columns.values()), None)
        repeated = target.model_dump(include={"untrained", *Accuracy.model_fields}) if target else {}
        return {"columns": columns, **repeated}


def as_encoder(model: Model, heads: Heads = None, size: int | None = None) -> Encoder:
    encoder = model if isinstance(model, Encoder) else load(model)
    return encoder if heads is None and size is None else encoder.variant(heads, size)


def model_name(model: Model) -> str:
    return model.spec.backbone if isinstance(model, Encoder) else os.fspath(model)


def images_for(spec: EncoderSpec, catalog: Catalog, progress: Progress, embedding: bool = True) -> ImageSet:
    """Decoded as the encoder's training images were."""
    return load_images(catalog, spec.stored_side, progress, spec.channels, spec.value_range, embedding)
