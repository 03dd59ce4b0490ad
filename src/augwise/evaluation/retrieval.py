"""The share of a test image's nearest training images that have its class, for two models."""

from __future__ import annotations

from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.intervals import effective_count, mean_interval, wilson
from augwise.data.neighbours import nearest
from augwise.embeddings.chunks import rows_of
from augwise.evaluation.scores import Task

_NEIGHBOURS = 10


class Precision(BaseModel):
    precision: float
    low: float
    high: float


class Rival(Precision):
    model: str


class RetrievalScores(Precision):
    k: int
    test_images: int
    against: Rival


def retrieval(task: Task, rival_features: Tensor, rival_name: str) -> RetrievalScores:
    fit, test = task.split.fit, task.split.test
    k = min(_NEIGHBOURS, len(fit))

    def precision(features: Tensor) -> dict[str, float]:
        _, rows = nearest(rows_of(features, test), rows_of(features, fit), k, task.device)
        shares = (task.codes[fit][rows] == task.truth[:, None]).double().mean(dim=1)
        mean, group_ids = float(shares.mean()), task.group_ids_of(test)
        low, high = mean_interval(shares) if group_ids is None else wilson(mean, effective_count(shares, group_ids))
        return {"precision": mean, "low": low, "high": high}

    against = Rival(model=rival_name, **precision(rival_features))
    return RetrievalScores(**precision(task.features), k=k, test_images=len(test), against=against)
