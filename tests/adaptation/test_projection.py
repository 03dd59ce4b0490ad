import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

from augwise.adaptation.joining import fit_projections, spread
from augwise.adaptation.projection import Components, neighbours_of


def classes_behind_noise(count, seed=0):
    """Four classes differ in a few directions, and much larger noise fills the others. Mixed, so no axis tells."""
    random = torch.Generator().manual_seed(seed)
    codes, mixing = torch.arange(count) % 4, torch.linalg.qr(torch.randn(40, 40, generator=torch.Generator())).Q
    signal = 2 * torch.eye(4)[codes] + 0.1 * torch.randn(count, 4, generator=random)
    return torch.cat([signal, torch.randn(count, 36, generator=random)], dim=1) @ mixing, codes


def test_neighbours_are_scikit_learns():
    features = torch.randn(50, 8)
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors(return_distance=False)
    assert neighbours_of(features).tolist() == expected.tolist()


def test_the_projection_whitens_the_differences_between_neighbours_down_to_its_floor():
    features = torch.randn(200, 6) @ torch.randn(6, 6)
    neighbours, standard = (
        neighbours_of(features),
        ((features - features.mean(0)) / features.std(0, correction=0)).numpy(),
    )
    within = np.mean([np.outer(*[standard[i] - standard[j]] * 2) for i in range(200) for j in neighbours[i]], axis=0)
    metric = np.linalg.inv(within + eigh(within)[0].mean() * np.eye(6))
    products = standard @ metric @ standard.T
    found = Components.of(features, 6).projection(neighbours)(features)
    np.testing.assert_allclose(found @ found.T, products / np.sqrt(np.outer(*[products.diagonal()] * 2)), atol=1e-3)


def test_a_few_labels_go_further_on_new_images():
    (features, codes), (new, truth) = classes_behind_noise(1000), classes_behind_noise(1000, seed=1)
    project = fit_projections(features, 40)["layers"]
    before, after = (
        LogisticRegression(C=30).fit(f(features[:8]), codes[:8]).score(f(new), truth)
        for f in (torch.nn.functional.normalize, project)
    )
    assert after > before + 0.03


def test_a_teacher_that_spreads_the_images_out_is_trusted():
    features, specialist = torch.randn(300, 32), torch.randn(300, 8)
    assert spread(features) == pytest.approx(1, abs=0.03) and spread(features + 10) < 0.02
    trusted, crowded = (fit_projections(each, 16, specialist)["frozen"].weight for each in (features, features + 10))
    assert trusted > 1 > crowded
    assert crowded < fit_projections(features + 10, 16, specialist, gray=True)["frozen"].weight < trusted


@pytest.mark.parametrize("features", [torch.ones(20, 8), torch.randn(2, 8)], ids=["blank", "two"])
def test_degenerate_features_stay_finite(features):
    assert all(part(features).isfinite().all() for part in fit_projections(features, 8, features).values())
