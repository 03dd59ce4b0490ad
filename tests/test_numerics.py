import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from augwise.numerics import leading_axes, left_out_errors, principal_axes, ridge, whitening

SHAPES = [(30, 8), (8, 30)]


@pytest.mark.parametrize("shape", SHAPES)
def test_ridge_regression_is_that_of_scikit_learn(shape):
    points, targets, weights = torch.randn(shape), torch.randn(shape[0], 3), torch.rand(shape[0]) + 0.1
    expected = Ridge(0.7, fit_intercept=False).fit(points.numpy(), targets.numpy(), weights.numpy()).coef_.T
    assert ridge(points, targets, 0.7, weights).numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("groups", [None, np.arange(12) // 3])
def test_left_out_errors_are_those_of_fitting_again(groups):
    points, targets = torch.randn(12, 5).double(), torch.randn(12, 2).double()
    found = left_out_errors(points @ points.T, targets, 0.5, groups)
    for row in range(12):
        others = np.arange(12) != row if groups is None else groups != groups[row]
        fitted = Ridge(0.5, fit_intercept=False).fit(points[others].numpy(), targets[others].numpy())
        assert found[row].numpy() == pytest.approx(targets[row].numpy() - fitted.predict(points[[row]].numpy())[0])


@pytest.mark.parametrize("symmetric", [False, True])
def test_whitening_turns_the_raised_covariance_into_the_identity(symmetric):
    rows = torch.randn(4, 6)
    matrix = whitening(rows.T @ rows, 0.1, symmetric)
    assert torch.allclose(matrix.T @ (rows.T @ rows + 0.1 * torch.eye(6)) @ matrix, torch.eye(6), atol=1e-4)
    assert torch.allclose(matrix, matrix.T, atol=1e-5) == symmetric


@pytest.mark.parametrize("shape", SHAPES)
def test_axes_are_those_of_the_singular_value_decomposition(shape):
    rows = torch.randn(shape)
    _, lengths, axes = np.linalg.svd(rows.numpy())
    energies, exact = principal_axes(rows)
    found, leading = leading_axes(rows, 4)
    assert energies.flip(0)[:4].sqrt().numpy() == pytest.approx(lengths[:4], rel=1e-4)
    assert found.numpy() == pytest.approx(lengths[:4], rel=1e-4)
    for each in (exact.flip(1)[:, :4], leading):
        assert np.abs(axes[:4] @ each.numpy()) == pytest.approx(np.eye(4), abs=1e-3)
