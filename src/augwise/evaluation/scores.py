"""Run the protocols on a label column, for an encoder and for its untrained twin."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from augwise.data.imageset import Labels
from augwise.data.splits import ProbeSplit
from augwise.evaluation.knn import knn_predict
from augwise.evaluation.linear import LogisticProblem, choose_penalty


class Accuracy(BaseModel):
    """Fractions of the test images. A protocol that was not run is None."""

    model_config = ConfigDict(frozen=True)

    knn: float | None = None
    linear: float | None = None


class ColumnScores(Accuracy):
    untrained: Accuracy
    majority: float  # of always naming the commonest training class
    classes: int
    train_images: int
    test_images: int
    k: int


def _knn(features: Tensor, codes: Tensor, split: ProbeSplit, k: int) -> Tensor:
    return knn_predict(features[split.fit], codes[split.fit], features[split.test], k)


def _linear(features: Tensor, codes: Tensor, split: ProbeSplit, k: int) -> Tensor:
    penalty = choose_penalty(features[split.tune_fit], codes[split.tune_fit], features[split.tune], codes[split.tune])
    return LogisticProblem(features[split.fit], codes[split.fit]).solve(penalty).predict(features[split.test])


# Each returns its predictions for the test images.
PROTOCOLS: dict[str, Callable[[Tensor, Tensor, ProbeSplit, int], Tensor]] = {"knn": _knn, "linear": _linear}


def score_column(
    features: Tensor, untrained_features: Tensor, labels: Labels, split: ProbeSplit, protocols: Sequence[str], k: int
) -> ColumnScores:
    codes, k = torch.from_numpy(labels.codes), min(k, len(split.fit))

    def accuracy(predictions: Tensor) -> float:
        return int((predictions == codes[split.test]).sum()) / len(split.test)

    def run(embeddings: Tensor) -> dict[str, float]:
        return {name: accuracy(PROTOCOLS[name](embeddings, codes, split, k)) for name in protocols}

    return ColumnScores(
        **run(features),
        untrained=Accuracy(**run(untrained_features)),
        majority=accuracy(codes[split.fit].bincount().argmax()),
        classes=len(labels.classes),
        train_images=len(split.fit),
        test_images=len(split.test),
        k=k,
    )
