"""Least squares within bounds. SciPy has it, but importing that would take longer than the rest of `predict`."""

from __future__ import annotations

import numpy as np

# Of a column's own squared length. It makes the solution unique where columns repeat each other.
_RIDGE = 1e-12
# A smaller slope, for columns of unit length, is rounding.
_LEAST_SLOPE = 1e-9
_MOST_STEPS_PER_COLUMN = 5


def bounded_least_squares(matrix: np.ndarray, target: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The x from 0 to `upper` that brings `matrix @ x` nearest to the target, by Stark and Parker's active sets."""
    lengths = np.linalg.norm(matrix, axis=0).clip(min=1e-12)
    unit = matrix / lengths
    gram = unit.T @ unit + _RIDGE * np.eye(len(upper))
    moments = unit.T @ target
    upper = upper * lengths

    solution = np.zeros(len(upper))
    free = np.zeros(len(upper), bool)
    for _ in range(_MOST_STEPS_PER_COLUMN * len(upper)):
        slopes = moments - gram @ solution
        gains = np.where(solution > 0, -slopes, slopes) * ~free
        if gains.max() <= _LEAST_SLOPE:
            break
        free[gains.argmax()] = True
        _move_free_variables(gram, moments, upper, solution, free)
    return solution / lengths


def _move_free_variables(
    gram: np.ndarray, moments: np.ndarray, upper: np.ndarray, solution: np.ndarray, free: np.ndarray
) -> None:
    """Towards their best values, in place. One that meets a bound on the way stays there, and is no longer free."""
    while free.any():
        places = np.flatnonzero(free)
        step = np.linalg.solve(gram[np.ix_(places, places)], (moments - gram @ solution)[places])
        bounds = np.where(step > 0, upper[places], 0)
        room = np.abs(bounds - solution[places]) / np.abs(step).clip(min=1e-100)
        first = room.argmin()
        solution[places] += min(1.0, room[first]) * step
        if room[first] >= 1:
            return
        solution[places[first]] = bounds[first]
        free[places[first]] = False
