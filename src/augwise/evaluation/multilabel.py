"""Tasks with several findings per image: a probe with one sigmoid for each finding, and its scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers import metrics
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metrics import Bounded
from augwise.evaluation.cross_validation import Folded, untuned_probe


class FindingScores(BaseModel):
    """A finding that every image has, or none, cannot be scored."""

    positives: int
    auroc: Bounded | None = None
    average_precision: float | None = None


class MultilabelScores(BaseModel):
    """The means are over the findings that can be scored."""

    images: int
    auroc: float | None
    average_precision: float | None
    findings: dict[str, FindingScores]


def multilabel_scores(
    logits: Tensor, present: Tensor, classes: Sequence[str], group_ids: np.ndarray | None = None
) -> MultilabelScores:
    """From `logits` [image, finding], or [image, repeat, finding] for a mean over repeats."""
    from sklearn.metrics import average_precision_score

    repeats = logits.reshape(len(logits), -1, len(classes)).transpose(0, 1).numpy()
    weights = metrics.bootstrap_weights(np.arange(len(logits)) if group_ids is None else group_ids)
    findings = {name: FindingScores(positives=int(own.sum())) for name, own in zip(classes, present.T, strict=True)}
    for place, (found, own) in enumerate(zip(findings.values(), present.T.numpy(), strict=True)):
        if 0 < found.positives < len(own):
            areas = [metrics.auroc(each[:, [place]], own[:, None], weights) for each in repeats]
            found.auroc = Bounded.of(np.mean(areas, axis=0))
            found.average_precision = float(np.mean([average_precision_score(own, each[:, place]) for each in repeats]))
    scored = [(found.auroc.value, found.average_precision) for found in findings.values() if found.auroc]
    auroc, precision = np.array(scored).mean(axis=0) if scored else (None, None)
    return MultilabelScores(images=len(logits), auroc=auroc, average_precision=precision, findings=findings)


def multilabel_probe(features: Tensor, present: Tensor) -> LinearProbe:
    """The sigmoid of its logits is each finding's probability. `present` is booleans [image, finding]."""
    return untuned_probe(features, present, present.shape[1])


def cross_validated_scores(
    features: Tensor, present: Tensor, classes: Sequence[str], group_ids: np.ndarray | None = None
) -> MultilabelScores:
    """Of `multilabel_probe`, with each group in one fold."""
    folded = Folded(features, strata(present), group_ids, classes)
    logits = folded.held_out(lambda kept: multilabel_probe(features[kept], present[kept]))
    return multilabel_scores(logits, present, classes, group_ids)


def strata(present: Tensor) -> Tensor:
    """[image]: its rarest finding, counted from 1, or 0. Folds that share these out evenly leave no finding out."""
    rarity = present / present.sum(dim=0).clamp(min=1)
    return (rarity.argmax(dim=1) + 1) * present.any(dim=1)
