"""Embed a sample under a policy, and measure all that its images and labels allow."""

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
from augwise.data.imageset import NO_LABEL, evenly_spaced
from augwise.diagnosis.probes import PIXEL_SIZE, invariance_profile, measure_cues, measure_shortcut
from augwise.diagnosis.results import ClassPair, ClassPart, CurvePoint, Diagnosis, Misaligned, Sample
from augwise.embeddings.embedder import Embedder
from augwise.errors import listing
from augwise.theory.measures import view_distances
from augwise.theory.parts import typical_distance
from augwise.views.plan import Plan
from augwise.views.policy import Policy, single_ops
from augwise.views.render import render

_LIPSCHITZ_IMAGES, _LEAST_ALIGNED = 300, 6
_FEWEST_TO_PROFILE = 6

_CURVE_QUANTILES = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1.0)
_PAIRS, _BORDERLINE = 3, 4


def view_plan(embedder: Embedder, indices: np.ndarray, policy: Policy, views: int, seed: int) -> Plan:
    """View 0 is the image itself."""
    plan = embedder.plan(indices, policy, views, seed)
    for column in plan.columns.values():
        column[:, 0] = np.zeros((), column.dtype)
    return embedder.framing.applied_to(plan, embedder.images.shapes[indices])


def examine(
    embedder: Embedder, indices: np.ndarray, available: int, policy: Policy, views: int, seed: int
) -> Diagnosis:
    images, pixel_size = embedder.images, min(embedder.size, PIXEL_SIZE)
    plan = view_plan(embedder, indices, policy, views, seed)
    with embedder.progress.task("Diagnosing", len(indices) * (views + len(single_ops(images.channels)))) as advance:
        z = embedder.planned(indices, plan, advance)
        usable, gaps = _usable(z, [images.ids[index] for index in indices])
        if measurable := bool(usable.any()):
            indices, plan, z = indices[usable], plan[usable], z[usable]
        fields: dict[str, Any] = {}
        if measurable and len(indices) >= _FEWEST_TO_PROFILE:
            fields["invariance"] = invariance_profile(embedder, indices, z[:, 0], seed, advance)
            if lost := single_ops(images.channels).keys() - fields["invariance"].keys():
                gaps.append(f"Under {listing(sorted(lost))} there are no finite embeddings, so the profile omits that.")
        elif measurable:
            gaps.append(f"The invariance profile needs {_FEWEST_TO_PROFILE} images or more.")

    paths = [images.ids[index] for index in indices]
    pixels = render(images.batch(indices), plan.shrunk(embedder.size, pixel_size), pixel_size)
    if measurable:
        fields |= _embedding_measures(pixels, z, paths)
        if math.isinf(fields["lipschitz"]):
            del fields["lipschitz"]
            gaps.append("Equal views got different embeddings, so there is no Lipschitz estimate and no bound.")
        columns = {name: torch.from_numpy(labels.codes[indices]) for name, labels in images.columns.items()}
        fields["cues"] = measure_cues(pixels[:, 0], z[:, 0], columns, images.group_ids_of(indices))
        if images.groups is not None:
            known = None if images.target is None else images.target.codes[indices]
            fields["group"] = measure_shortcut(z[:, 0], images.groups.codes[indices], known)
            if fields["group"] is None:
                gaps.append("Too few sampled images share a group to say whether the embeddings reveal it.")
    if images.target is None:
        gaps.append("Without labels there are no classes, so divergence, concentration and the bound are left out.")
    elif len(rows := _rows_in_classes(images.target.codes[indices], images.target.classes, gaps)):
        codes, classes = torch.from_numpy(images.target.codes[indices[rows]]), images.target.classes
        kept = slice(None) if len(rows) == len(indices) else rows  # spares a copy of the views
        fields |= class_measures(
            pixels[kept],
            z[kept] if measurable else None,
            codes,
            classes,
            [paths[i] for i in rows],
            fields.get("lipschitz"),
        )
    sample = Sample(images=len(indices), available=available, views=views, pixel_size=pixel_size)
    return Diagnosis(policy=str(policy), sample=sample, gaps=gaps, features=z.shape[2], **fields)


def _usable(z: Tensor, paths: list[str]) -> tuple[np.ndarray, list[str]]:
    """Which images' embeddings can be measured, and sentences about the rest."""
    finite = z.isfinite().all(dim=2).all(dim=1).numpy()
    nothing, left = np.zeros_like(finite), "so only what the pixels show is measured"
    if finite.sum() < 2:
        return nothing, [f"The embeddings are not finite, {left}. If training diverged, lower its rate."]
    if normalize(z[finite, 0]).std(dim=0).max() < 1e-6:
        return nothing, [f"Every image gets the same embedding, {left}. If training collapsed, lower its rate."]
    broken = [path for path, good in zip(paths, finite, strict=True) if not good]
    return finite, [f"Left out, because their embeddings are not finite: {listing(broken, 3)}."] * bool(broken)


def _embedding_measures(pixels: Tensor, z: Tensor, paths: list[str]) -> dict[str, Any]:
    widest, pairs = view_distances(z).flatten(1).max(dim=1)
    few = evenly_spaced(np.arange(len(z)), _LIPSCHITZ_IMAGES)
    return {
        "alignment": theory.alignment(z),
        "worst_alignment": theory.worst_alignment(z),
        "uniformity": theory.uniformity(z),
        "effective_rank": theory.effective_rank(z[:, 0]),
        "info_nce": theory.info_nce_split(z[few]),
        "lipschitz": theory.lipschitz(pixels[few], z[few]),
        "least_aligned": [
            Misaligned(path=paths[row], distance=float(widest[row]), views=divmod(int(pairs[row]), z.shape[1]))
            for row in widest.argsort(descending=True, stable=True)[:_LEAST_ALIGNED].tolist()
        ],
    }


def _rows_in_classes(codes: np.ndarray, classes: tuple[str, ...], gaps: list[str]) -> np.ndarray:
    """The images whose class has another in the sample. What that leaves out is added to `gaps`."""
    counts = np.bincount(codes[codes != NO_LABEL], minlength=len(classes))
    if len(thin := np.flatnonzero(counts < 2)):
        gaps.append(f"Classes with fewer than two sampled images are left out: {listing(classes[c] for c in thin)}.")
    if (counts >= 2).sum() < 2:
        gaps.append("Divergence and the bound compare classes, so they need two classes of two images or more.")
    return np.flatnonzero(np.isin(codes, np.flatnonzero(counts >= 2)))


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
