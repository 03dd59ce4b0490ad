"""The largest clique of a graph: by local search first, then by branch and bound for as long as that is cheap."""

from __future__ import annotations

import numpy as np

EXACT_UP_TO = 64
_SEARCH_MOVES, _TABU_MOVES = 400, 7
_MOST_BRANCHES = 200


def largest_clique(adjacent: np.ndarray, known: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """The nodes of a clique at least as large as the `known` one, and whether it is proved to be a largest.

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
