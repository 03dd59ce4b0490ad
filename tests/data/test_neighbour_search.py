import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from augwise.data import neighbours
from augwise.embeddings.whitening import neighbour_whitening

FEATURES = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("groups", [None, np.arange(120) // 7])
def test_the_nearest_others_are_those_of_a_full_matrix(groups, monkeypatch):
    monkeypatch.setattr(neighbours, "_BANK_AT_ONCE", 50)
    ids = np.arange(120) if groups is None else groups
    cosines = normalize(FEATURES) @ normalize(FEATURES).T
    cosines[torch.from_numpy(ids[:, None] == ids)] = -2
    found, rows = neighbours.nearest_others(FEATURES, 4, groups)
    assert rows.tolist() == cosines.topk(4).indices.tolist()
    torch.testing.assert_close(found, cosines.topk(4).values)


def test_the_approximate_search_leaves_out_the_group_too(monkeypatch):
    groups = np.arange(120) // 7
    exact = neighbours.nearest_others(FEATURES, 4, groups)[1]
    monkeypatch.setattr(neighbours, "_MOST_EXACT", 10)  # ten cells, all of which are searched
    assert neighbours.nearest_others(FEATURES, 4, groups)[1].tolist() == exact.tolist()


def test_an_image_without_enough_others_is_given_itself():
    cosines, rows = neighbours.nearest_others(FEATURES[:3], 5, np.array([0, 0, 1]))
    assert rows[:2].tolist() == [[2, 0], [2, 1]]
    assert cosines[:2, 1].isinf().all()


def test_the_whitening_inverts_the_shrunk_covariance_of_the_differences():
    points = FEATURES * torch.arange(1, 7) + 5
    rows = neighbours.nearest_others(points, 3)[1]
    differences = (points[:, None] - points[rows]).flatten(0, 1)
    covariance = differences.T @ differences / len(differences)
    shrunk = covariance + covariance.diag().mean() * torch.eye(6)
    whitening = neighbour_whitening(points, rows)
    torch.testing.assert_close(whitening.T @ shrunk @ whitening, torch.eye(6), atol=1e-4, rtol=0)
