"""Was adapting worth it? The answer with labels, and the weaker one without."""

from __future__ import annotations

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from augwise.adaptation.joining import FAMILIAR_SPREAD, spread
from augwise.adaptation.projection import neighbours_of
from augwise.adaptation.results import LabelledScores, SideBySide, Worth
from augwise.classifiers.linear import LogisticProblem
from augwise.data.imageset import ImageSet
from augwise.data.splits import probe_split
from augwise.evaluation.scores import Task
from augwise.models.framing import Framing
from augwise.views.draw import shuffled
from augwise.views.properties import properties

_PIXEL_SIZE, _FEWEST_IMAGES = 32, 200
_FEW_LABELS, _DRAWS, _INVERSE_PENALTY, _K = (50, 300), 5, 30, 20


def worth(frozen: Tensor, adapted: Tensor, images: ImageSet, indices: np.ndarray) -> Worth:
    """From the two encoders' embeddings of these images."""
    both = [normalize(each - each.mean(dim=0)) for each in (frozen, adapted)]
    neighbours, shared = [neighbours_of(each) for each in both], {}
    for name, values in properties(Framing(squash=True).render(images.batch(indices), _PIXEL_SIZE)).items():
        if (variance := float(values.var(dim=0, correction=0).sum())) > 1e-8:
            gaps = [float((values[:, None] - values[rows]).square().sum(dim=2).mean()) for rows in neighbours]
            before, after = (max(0.0, 1 - gap / (2 * variance)) for gap in gaps)
            shared[name] = SideBySide(frozen=before, adapted=after)
    if len(indices) < _FEWEST_IMAGES:
        return Worth(properties=shared, verdict="unknown")
    found = spread(frozen)
    return Worth(properties=shared, spread=found, verdict="likely" if found < FAMILIAR_SPREAD else "small")


def _accuracy(unit: Tensor, codes: Tensor, fit: np.ndarray, test: np.ndarray) -> float:
    problem = LogisticProblem(unit[fit], codes[fit], int(codes.max()) + 1, False)
    return float((problem.solve(1 / (_INVERSE_PENALTY * len(fit))).predict(unit[test]) == codes[test]).double().mean())


def labelled_scores(features: Tensor, images: ImageSet) -> LabelledScores | None:
    """None if the labels are too few to score with."""
    if images.target is None or (split := probe_split(images, images.target)) is None:
        return None
    task, unit = Task(features, images.target, split, images.group_ids), normalize(features - features.mean(dim=0))
    draws = [shuffled(split.fit, f"few labels/{draw}") for draw in range(_DRAWS)]
    few = {
        str(count): float(np.mean([_accuracy(unit, task.codes, draw[:count], split.test) for draw in draws]))
        for count in _FEW_LABELS
        if count <= len(split.fit)
    }
    return LabelledScores(**dict(task.scored(("knn", "linear"), min(_K, len(split.fit)))[0]), few_labels=few)
