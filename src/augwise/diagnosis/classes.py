"""The part of a diagnosis that needs labels: concentration, divergence, the bound, and who confuses with whom."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from augwise import theory
from augwise.diagnosis.results import ClassPair, ClassPart, CurvePoint
from augwise.theory.parts import typical_distance

_CURVE_QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1.0)
_PAIRS, _BORDERLINE = 3, 4


def class_measures(
    views: Tensor,
    z: Tensor | None,
    codes: Tensor,
    classes: Sequence[str],
    paths: Sequence[str],
    lipschitz: float | None,
) -> dict[str, Any]:
    """Fields of a Diagnosis. Every class has two images or more; `z` is None if the embeddings are unusable."""
    plain, augmented = (_within_classes(part, codes) for part in (views[:, :1], views))
    pairs = (codes[:, None] == codes).triu_(1)
    delta = typical_distance(plain, codes)
    deltas = {delta, *np.quantile(augmented[pairs].numpy(), _CURVE_QUANTILES).tolist()}
    curve = theory.concentration_curve(augmented, codes, deltas)
    quoted = next(point for point in curve if point.delta == delta)

    def described(code: int, part: theory.MainPart) -> ClassPart:
        outside = np.setdiff1d(np.flatnonzero(codes.numpy() == code), part.members)
        remoteness = augmented[outside][:, part.members].mean(dim=1).numpy()
        members, outsiders = ([paths[i] for i in some] for some in (part.members, outside[np.argsort(-remoteness)]))
        return ClassPart(sigma=part.sigma, exact=part.exact, members=members, outsiders=outsiders)

    def on_curve(point: theory.Concentration) -> CurvePoint:
        by_class = {classes[code]: part.sigma for code, part in point.classes.items()}
        return CurvePoint(delta=point.delta, sigma=point.sigma, exact=point.exact, classes=by_class)

    fields = {
        "delta": delta,
        "sigma": quoted.sigma,
        "sigma_exact": quoted.exact,
        "sigma_unaugmented": theory.concentration(plain, codes, delta),
        "curve": [on_curve(point) for point in curve],
        "main_parts": {classes[code]: described(code, part) for code, part in quoted.classes.items()},
    }
    if z is None or len(quoted.classes) < 2:
        return fields
    return fields | {
        "divergence": theory.divergence(z, codes),
        "bound": None if lipschitz is None else theory.error_bound(z, codes, curve, lipschitz, explain_at=delta),
        "closest_classes": _closest_classes(z, codes, classes, paths),
    }


def _within_classes(views: Tensor, codes: Tensor) -> Tensor:
    """Concentration reads no distance between classes, so those are left infinite."""
    distances = torch.full((len(codes), len(codes)), math.inf)
    for code in codes.unique():
        members = (codes == code).nonzero()[:, 0]
        distances[members[:, None], members] = theory.augmented_distance(views[members])
    return distances


def _closest_classes(z: Tensor, codes: Tensor, classes: Sequence[str], paths: Sequence[str]) -> list[ClassPair]:
    present, centres = codes.unique().tolist(), theory.class_centres(z, codes)
    to_centres = torch.cdist(normalize(z[:, 0]), centres)
    cosines = cosine_similarity(centres[:, None], centres, dim=2).numpy()

    def described(pair: tuple[int, int]) -> ClassPair:
        leanings, borderline = [], []
        for own, other in (pair, pair[::-1]):
            members = (codes == present[own]).nonzero()[:, 0]
            leanings.append(to_centres[members, own] - to_centres[members, other])
            borderline.append([paths[i] for i in members[leanings[-1].argsort(descending=True)[:_BORDERLINE]]])
        return ClassPair(
            classes=(classes[present[pair[0]]], classes[present[pair[1]]]),
            cosine=cosines[pair],
            confusion=float((torch.cat(leanings) > 0).double().mean()),
            borderline=(borderline[0], borderline[1]),
        )

    pairs = sorted(itertools.combinations(range(len(present)), 2), key=lambda pair: -cosines[pair])
    return [described(pair) for pair in pairs[:_PAIRS]]
