"""Embed a sample under a policy, and measure all that its images and labels allow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise import theory
from augwise.data.imageset import NO_LABEL, evenly_spaced
from augwise.diagnosis.classes import class_measures
from augwise.diagnosis.invariance import PIXEL_SIZE, invariance_profile
from augwise.diagnosis.pixel_statistics import measure_cues
from augwise.diagnosis.results import Diagnosis, Misaligned, Sample
from augwise.diagnosis.shortcut import measure_shortcut
from augwise.embeddings.embedder import Embedder
from augwise.errors import listing
from augwise.theory.measures import view_distances
from augwise.views.plan import Plan
from augwise.views.policy import Policy, single_ops
from augwise.views.render import render

_LIPSCHITZ_IMAGES, _LEAST_ALIGNED = 300, 6
_FEWEST_TO_PROFILE = 6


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
