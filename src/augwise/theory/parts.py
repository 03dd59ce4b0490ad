"""Concentration: the largest part of each class in which all pairs lie within delta."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from augwise.errors import InputError
from augwise.theory.distance import augmented_distance

EXACT_UP_TO = 64
_SEARCH_MOVES, _TABU_MOVES = 400, 7
_MOST_BRANCHES = 200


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


def typical_concentration(views: Tensor, codes: Tensor) -> tuple[float, Tensor]:
    """Sigma at the typical distance, and the augmented distances. View 0 of `views` [N,m,...] is the image itself."""
    distances = augmented_distance(views)
    return concentration(distances, codes, typical_distance(augmented_distance(views[:, :1]), codes)), distances


def _as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def largest_clique(adjacent: np.ndarray, known: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """The nodes of a clique at least as large as the `known` one, and whether it is proved to be a largest.

    Local search comes first, then branch and bound for as long as that is cheap.
    `adjacent` is a symmetric boolean matrix. Up to EXACT_UP_TO nodes the proof is always completed.
    """
    conflicts = ~adjacent
    np.fill_diagonal(conflicts, False)
    order = _peeling_order(conflicts)
    best = _local_search(conflicts, order)
    if known is not None and len(known) > len(best):
        best = known
    # With the best-connected nodes first, the colouring bound is tightest.
    search = _BranchAndBound(conflicts[np.ix_(order, order)], len(best))
    proved = search.extend([], (1 << len(order)) - 1)
    return np.sort(best if search.best is None else order[search.best]), proved


def _peeling_order(conflicts: np.ndarray) -> np.ndarray:
    """The reverse of removing, again and again, the node with the most conflicts."""
    counts, removed = conflicts.sum(axis=1), []
    for _ in range(len(conflicts)):
        removed.append(node := counts.argmax())
        counts -= conflicts[node]
        counts[node] = -1
    return np.array(removed[::-1])


def _local_search(conflicts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Add a node that conflicts with the fewest members, drop those, and keep them out for a few moves."""
    random, count = np.random.default_rng(0), len(order)
    inside, clashes, barred_until = np.zeros(count, bool), np.zeros(count, np.int64), np.zeros(count, np.int64)
    for node in order:
        if not clashes[node]:
            inside[node] = True
            clashes += conflicts[node]
    best = np.flatnonzero(inside)
    for move in range(min(_SEARCH_MOVES, 4 * (count - len(best))) if count > EXACT_UP_TO else 0):
        if not len(allowed := np.flatnonzero(~inside & (barred_until <= move))):
            continue
        node = allowed[(clashes[allowed] + random.random(len(allowed))).argmin()]
        dropped = np.flatnonzero(inside & conflicts[node])
        inside[node], inside[dropped], barred_until[dropped] = True, False, move + _TABU_MOVES + random.integers(5)
        clashes += conflicts[node] - conflicts[dropped].sum(axis=0)
        if inside.sum() > len(best):
            best = np.flatnonzero(inside)
    return best


class _BranchAndBound:
    """A clique takes at most one node of each colour (Tomita and Seki 2003). Sets of nodes are bits of an int."""

    def __init__(self, conflicts: np.ndarray, size_to_beat: int) -> None:
        self.conflicts = [int.from_bytes(row.tobytes(), "little") for row in np.packbits(conflicts, 1, "little")]
        self.branches_left = np.inf if len(conflicts) <= EXACT_UP_TO else _MOST_BRANCHES
        self.size = size_to_beat
        self.best: list[int] | None = None

    def extend(self, clique: list[int], candidates: int) -> bool:
        """False if the search was given up."""
        if len(clique) > self.size:
            self.best, self.size = clique, len(clique)
        self.branches_left -= 1
        for node, colours in reversed(self._coloured(candidates)):
            if len(clique) + colours <= self.size:
                break
            candidates ^= 1 << node
            if self.branches_left <= 0 or not self.extend([*clique, node], candidates & ~self.conflicts[node]):
                return False
        return True

    def _coloured(self, nodes: int) -> list[tuple[int, int]]:
        coloured, colour = [], 0
        while nodes:
            free, colour = nodes, colour + 1
            while free:
                node = (free & -free).bit_length() - 1
                coloured.append((node, colour))
                nodes ^= 1 << node
                free &= self.conflicts[node]
        return coloured
