"""What an embedding still tells: the parameter of each op, the cues that labels need, and the group."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from augwise.classifiers.linear import LogisticProblem
from augwise.classifiers.metrics import Z
from augwise.data.imageset import NO_LABEL
from augwise.data.neighbours import nearest
from augwise.data.splits import folds
from augwise.diagnosis.results import Cue, Invariance, Shortcut
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.numerics import principal_axes
from augwise.progress import Advance
from augwise.theory.measures import movement
from augwise.views.formulas import kept_channels
from augwise.views.plan import Plan
from augwise.views.policy import Policy, single_ops
from augwise.views.render import render

# Distances in pixel space are taken at no more than this side.
PIXEL_SIZE = 32
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)

_FOLDS, _PENALTY, _FEWEST_IMAGES = 3, 0.03, 30
_DIRECTIONS = 8

_FEWEST_IN_GROUPS = 10


def invariance_profile(
    embedder: Embedder, indices: np.ndarray, clean: Tensor, seed: int, advance: Advance
) -> dict[str, Invariance]:
    """`clean` [image, feature] are the images' own embeddings. An op whose embeddings are not finite is left out."""
    pixels, size, profile = embedder.images.batch(indices), min(embedder.size, PIXEL_SIZE), {}
    unchanged = embedder.plan(indices, Policy.parse("none"))
    unit, clean_pixels = normalize(clean), render(pixels, unchanged, size).flatten(1)
    for op, policy in single_ops(pixels.channels).items():
        plan = embedder.plan(indices, policy, seed=seed)
        try:
            changed = normalize(embedder.planned(indices, plan, advance)[:, 0])
        except InputError as error:  # a user's op that the policy may not even use
            embedder.progress.notice("op-failed", str(error))
            continue
        if changed.isfinite().all():
            parameters = [_parameter(op, each, pixels.shapes, pixels.channels) for each in (unchanged, plan)]
            profile[op] = Invariance(
                movement=movement(unit, changed),
                pixel_movement=movement(
                    clean_pixels, render(pixels, plan.shrunk(embedder.size, size), size).flatten(1)
                ),
                recovery=recovery(torch.stack([unit, changed], dim=1), torch.from_numpy(np.stack(parameters, axis=1))),
            )
    return profile


def recovery(features: Tensor, targets: Tensor) -> float:
    """From [image, view, ...] each. Ridge regression, scored on a third of the images that it never saw."""
    scored, views = torch.arange(len(features)) % 3 == 0, features.shape[1]
    x, y, queries, truth = (
        part[rows].flatten(0, 1).double() for rows in (~scored, scored) for part in (features, targets)
    )
    varying = (y.std(dim=0) > 1e-9) & (truth.std(dim=0) > 1e-9)
    if not varying.any():
        return 0.0
    x_mean, y_mean, y_std = x.mean(dim=0), y.mean(dim=0), y.std(dim=0)
    x, queries = x - x_mean, queries - x_mean
    y, truth = (((part - y_mean) / y_std)[:, varying] for part in (y, truth))

    variances, basis = principal_axes(x)
    projected = x @ basis
    correlations = projected.T @ y

    def weights(ridge: float) -> tuple[float, Tensor]:
        """With their error when each image is left out in turn. Its views must go together, being so alike."""
        damped = variances + ridge * variances.mean() + 1e-12
        fitted, blocks = correlations / damped[:, None], projected.unflatten(0, (-1, views))
        leverage = blocks / damped @ blocks.transpose(1, 2) + 1 / len(x)
        residuals = (y - projected @ fitted).unflatten(0, (-1, views))
        return float(torch.linalg.solve(torch.eye(views) - leverage, residuals).square().sum()), fitted

    best = min(map(weights, _RIDGES), key=lambda candidate: candidate[0])[1]
    return max(0.0, 1 - float((queries @ basis @ best - truth).square().sum() / truth.square().sum()))


def _parameter(op: str, plan: Plan, shapes: np.ndarray, channels: int) -> np.ndarray:
    """[image, number]: what a probe should recover of the op. An op that is off has the values that do nothing."""
    rows = plan.rows(op)
    if op == "crop":
        values = np.log(rows["height"] * rows["width"] / shapes.min(axis=1) ** 2)
    elif op == "rotate":
        values = np.eye(4)[rows["turns"]]
    elif op == "jitter":
        values = np.where(rows["on"][:, None], rows["factors"], (1, 1, 1, 0))[:, : 4 if channels == 3 else 2]
    elif op == "tilt":
        values = np.stack([np.cos(rows["radians"]), np.sin(rows["radians"])], axis=1)
    elif op == "zoom":
        values = np.log(np.where(rows["on"], rows["side"], 1))
    elif op == "stain":
        values = rows["shifts"]
    elif op == "gain":
        values = np.where(rows["on"][:, None], rows["factors"][:, :channels], 1)
    elif op == "gamma":
        values = np.log(np.where(rows["on"], rows["power"], 1))
    elif op == "jpeg":
        values = np.where(rows["on"], rows["quality"], 100)
    elif op == "dropout":
        values = kept_channels(rows, channels)
    else:
        values = rows[{"blur": "sigma", "noise": "std"}.get(op, "on")]
    return values.reshape(len(rows), -1).astype(np.float64)


def colour_statistics(views: Tensor) -> Tensor:
    """Quantiles of each channel's difference from gray, which is just what `gray` erases."""
    chroma = (views - views.mean(dim=1, keepdim=True)).flatten(2)
    picks = (torch.tensor([0.03, 0.25, 0.5, 0.75, 0.97]) * chroma.shape[2]).long()
    return chroma.sort(dim=2).values[..., picks].flatten(1)


def orientation_statistics(views: Tensor) -> Tensor:
    """Edge directions by quadrant, less their mean over the four quarter turns: just what `rotate` erases."""
    angles = torch.arange(_DIRECTIONS).view(-1, 1, 1) * 2 * math.pi / _DIRECTIONS

    def edges(gray: Tensor) -> Tensor:
        down, across = torch.gradient(gray, dim=(2, 3))
        strengths = (down * angles.sin() + across * angles.cos()).clamp(min=0).pow(4)
        energy = adaptive_avg_pool2d(strengths, 2).flatten(1).pow(0.25)
        return energy / energy.mean(dim=1, keepdim=True).clamp(min=1e-6)

    turned = torch.stack([edges(views.mean(dim=1, keepdim=True).rot90(turns, (2, 3))) for turns in range(4)])
    return turned[0] - turned.mean(dim=0)


def measure_cues(
    views: Tensor, features: Tensor, columns: Mapping[str, Tensor], group_ids: np.ndarray | None = None
) -> list[Cue]:
    """From clean views, their embeddings, and each label column's codes."""
    statistics = {"colour": colour_statistics(views), "orientation": orientation_statistics(views)}
    statistics = {kind: values for kind, values in statistics.items() if values.std(dim=0).max() > 1e-4}
    cues = []
    for column, codes in columns.items():
        known = codes != NO_LABEL
        if known.sum() < _FEWEST_IMAGES or len(codes[known].unique()) < 2:
            continue
        parts = torch.from_numpy(
            folds(codes[known].numpy(), None if group_ids is None else group_ids[known.numpy()], _FOLDS)
        )
        if len(parts.unique()) < _FOLDS:
            continue
        embedded = _cross_validated(features[known], codes[known], parts)
        for kind, values in statistics.items():
            # Repeated, or the penalty would let hundreds of features drown these few.
            weighted = values.repeat(1, max(1, features.shape[1] // (4 * values.shape[1])))
            together = _cross_validated(torch.cat([features, weighted], dim=1)[known], codes[known], parts)
            cue = Cue(
                kind=kind,
                column=column,
                alone=float(_cross_validated(weighted[known], codes[known], parts).mean()),
                encoder=float(embedded.mean()),
                together=float(together.mean()),
                noise=Z * float((together - embedded).std()) / len(together) ** 0.5,
            )
            cues.append(cue)
    return cues


def _cross_validated(features: Tensor, codes: Tensor, parts: Tensor) -> Tensor:
    """[image]: 1 where a probe that did not see the image is right."""
    correct = torch.zeros(len(codes), dtype=torch.float64)
    for fold in range(_FOLDS):
        held = parts == fold
        probe = LogisticProblem(features[~held], codes[~held]).solve(_PENALTY)
        correct[held] = (probe.predict(features[held]) == codes[held]).double()
    return correct


def measure_shortcut(features: Tensor, groups: np.ndarray, classes: np.ndarray | None) -> Shortcut | None:
    """None if too few of the images have another of their group beside them."""
    rows = np.flatnonzero(groups != NO_LABEL)
    features, groups = features[rows], groups[rows]
    sizes = np.bincount(groups)[groups]
    if (judged := sizes > 1).sum() < _FEWEST_IN_GROUPS or sizes[0] == len(groups):
        return None
    found = nearest(features, features, 2)[1].numpy()
    neighbours = np.where(found[:, 0] == np.arange(len(found)), found[:, 1], found[:, 0])
    # An encoder that knew the class and nothing more would find any image of that class.
    classes = np.zeros_like(groups) if classes is None else classes[rows] - NO_LABEL
    pairs = np.unique(groups * (classes.max() + 1) + classes, return_inverse=True)[1]
    chances = (np.bincount(pairs)[pairs] - 1) / np.maximum(np.bincount(classes)[classes] - 1, 1)
    return Shortcut(
        accuracy=(groups[neighbours] == groups)[judged].mean(),
        chance=chances[judged].mean(),
        groups=len(np.unique(groups[judged])),
        images=judged.sum(),
    )
