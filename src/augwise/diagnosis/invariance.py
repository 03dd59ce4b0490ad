"""For each op: how far it moves an embedding, and how well its parameter can be read back. It needs no labels."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.classifiers.linear import principal_axes
from augwise.diagnosis.results import Invariance
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.progress import Advance
from augwise.theory.measures import movement
from augwise.views.formulas import kept_channels
from augwise.views.plan import Plan
from augwise.views.policy import Policy, single_ops
from augwise.views.render import render

# Distances in pixel space are taken at no more than this side.
PIXEL_SIZE = 32
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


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
            embedder.progress.notice(str(error))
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
