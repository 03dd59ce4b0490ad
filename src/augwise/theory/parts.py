"""Concentration: the largest part of each class in which all pairs lie within delta."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augwise.errors import InputError
from augwise.theory.cliques import largest_clique


@dataclass(frozen=True)
class MainPart:
    """The largest set of a class's images that was found to lie within delta of each other."""

    members: np.ndarray  # indices of images
    sigma: float  # their share of the class
    exact: bool  # if not, a larger part may exist, and sigma is a lower bound


@dataclass(frozen=True)
class Concentration:
    """The main part of every class at one delta. `sigma` is the smallest of their shares."""

    delta: float
    classes: dict[Any, MainPart]  # by label

    @property
    def sigma(self) -> float:
        return min(part.sigma for part in self.classes.values())

    @property
    def exact(self) -> bool:
        """The others can only be larger than found, so it is enough that a smallest is exact."""
        return any(part.exact and part.sigma == self.sigma for part in self.classes.values())


def concentration(distances: Tensor, labels: Tensor, delta: float) -> float:
    """The share of a class, in the worst class, in which all pairs of images lie within `delta`.

    Parameters
    ----------
    distances : Tensor
        [N,N], from `augmented_distance`. Only those within a class are read.
    labels : Tensor or array
        [N]: each image's class.
    delta : float
        A distance in pixel space.

    Returns
    -------
    float
        The paper's sigma. `concentration_curve` also says whether it is exact or a lower bound.

    Examples
    --------
    >>> import torch
    >>> distances = augwise.theory.augmented_distance(torch.rand(8, 4, 12))
    >>> sigma = augwise.theory.concentration(distances, torch.arange(8) % 2, delta=1.0)
    """
    return concentration_curve(distances, labels, [delta])[0].sigma


def concentration_curve(distances: Tensor, labels: Tensor, deltas: Iterable[float]) -> list[Concentration]:
    """Find each class's main part, the largest in which all pairs lie within delta, at several deltas.

    Parameters
    ----------
    distances : Tensor
        [N,N], from `augmented_distance`. Only those within a class are read.
    labels : Tensor or array
        [N]: each image's class.
    deltas : iterable of float
        Distances in pixel space.

    Returns
    -------
    list of Concentration
        One for each delta, from the smallest up.

    Examples
    --------
    >>> import torch
    >>> distances = augwise.theory.augmented_distance(torch.rand(8, 4, 12))
    >>> curve = augwise.theory.concentration_curve(distances, torch.arange(8) % 2, [0.5, 1.0])
    """
    matrix, names = _as_array(distances), _as_array(labels)
    if names.ndim != 1 or matrix.shape != (len(names),) * 2 or not len(names):
        raise InputError(f"Got distances {list(matrix.shape)} and labels {list(names.shape)}. Pass [N,N] and [N].")
    curve = [Concentration(delta, {}) for delta in sorted(map(float, deltas))]
    if np.isnan(matrix).any() or not all(point.delta >= 0 for point in curve):
        raise InputError("A distance is not a number, or delta is not. Pass distances, and deltas from 0 up.")
    for label in np.unique(names).tolist():
        members, clique = np.flatnonzero(names == label), None
        within = matrix[np.ix_(members, members)]
        within = np.maximum(within, within.T)
        for point in curve:  # a clique stays one as delta grows
            clique, exact = largest_clique(within <= point.delta, clique)
            point.classes[label] = MainPart(members[clique], len(clique) / len(members), exact)
    return curve


def typical_distance(distances: Tensor, codes: Tensor) -> float:
    """The median within classes. Of unaugmented images, it is the delta at which one sigma is quoted."""
    return float(distances[(codes[:, None] == codes).triu_(1)].median())


def _as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
