import numpy as np
import pytest
from scipy.optimize import lsq_linear

from augwise.drift.least_squares import bounded_least_squares


@pytest.mark.parametrize("seed", range(20))
def test_it_comes_as_near_as_scipy(seed):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(3, 60, 2)
    matrix = random.normal(size=(rows, columns)) * 10 ** random.uniform(-2, 2, columns)
    matrix[0] = 100
    matrix[:, 1] = matrix[:, 0]
    target = np.append(100, random.normal(size=rows - 1))
    upper = np.where(random.random(columns) < 0.3, np.inf, random.uniform(0.01, 0.5, columns))
    found = bounded_least_squares(matrix, target, upper)
    assert ((found >= 0) & (found <= upper + 1e-12)).all()
    best = lsq_linear(matrix, target, (0, upper), "bvls", tol=1e-14).x
    assert np.linalg.norm(matrix @ found - target) <= np.linalg.norm(matrix @ best - target) + 1e-4
