import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from sklearn.linear_model import LogisticRegression

from augwise.adaptation.projection import Components, Views, fit_parts, frozen_part
from augwise.adaptation.survey import asymmetry, spread
from augwise.data.neighbours import nearest_others


def classes_behind_noise(count, seed=0):
    """Four classes differ in a few directions, and much larger noise fills the others. Mixed, so no axis tells."""
    random = torch.Generator().manual_seed(seed)
    codes, mixing = torch.arange(count) % 4, torch.linalg.qr(torch.randn(40, 40, generator=torch.Generator())).Q
    signal = 2 * torch.eye(4)[codes] + 0.1 * torch.randn(count, 4, generator=random)
    return torch.cat([signal, torch.randn(count, 36, generator=random)], dim=1) @ mixing, codes


def test_the_projection_whitens_the_differences_between_neighbours_down_to_its_floor():
    features = torch.randn(200, 6) @ torch.randn(6, 6)
    neighbours, standard = (
        nearest_others(features, 5)[1],
        ((features - features.mean(0)) / features.std(0, correction=0)).numpy(),
    )
    within = np.mean([np.outer(*[standard[i] - standard[j]] * 2) for i in range(200) for j in neighbours[i]], axis=0)
    metric = np.linalg.inv(within + eigh(within)[0].mean() * np.eye(6))
    products = standard @ metric @ standard.T
    found = Components.of(features, 6).projection(neighbours)(features)
    np.testing.assert_allclose(found @ found.T, products / np.sqrt(np.outer(*[products.diagonal()] * 2)), atol=1e-3)


def test_a_few_labels_go_further_on_new_images():
    (features, codes), (new, truth) = classes_behind_noise(1000), classes_behind_noise(1000, seed=1)
    project = fit_parts({}, features)["layers"]
    before, after = (
        LogisticRegression(C=30).fit(f(features[:8]).numpy(), codes[:8].numpy()).score(f(new).numpy(), truth.numpy())
        for f in (torch.nn.functional.normalize, project)
    )
    assert after > before + 0.03


def test_what_views_change_leaves_the_layers_and_is_kept_in_a_part_of_its_own():
    features = torch.randn(400, 40)
    shift = 3 * torch.eye(40)[0]
    views = Views(np.arange(200), features[:200] + torch.randn(200, 1) * shift + 0.01 * torch.randn(200, 40))
    without, parts = fit_parts({}, features), fit_parts({}, features, views=views)

    def moved(part):
        return (part(features + shift) - part(features)).norm(dim=1).mean() / part.weight

    assert moved(parts["layers"]) < 0.7 * moved(without["layers"]) < moved(parts["appearance"])
    kept, sides = parts["appearance"](features).numpy(), (features[:, 0] > 0).numpy()
    assert LogisticRegression(C=1e4).fit(kept, sides).score(kept, sides) > 0.95


def test_neighbours_are_sought_outside_an_images_group():
    """Each patient has a tint of their own. Within a group it never differs, so there it would pass for the class."""
    groups = np.arange(300) // 10
    tints = torch.randn(30, 10)[groups]
    features = torch.cat([tints + 0.01 * torch.randn(300, 10), torch.randn(300, 10)], dim=1)

    def share_of_tint(part):
        weights = part.matrix * features.std(dim=0)[:, None]
        return weights[:10].square().sum() / weights.square().sum()

    mixed, grouped = (fit_parts({}, features, groups=each)["layers"] for each in (None, groups))
    assert share_of_tint(grouped) < share_of_tint(mixed) - 0.1


def test_a_model_that_spreads_the_images_out_is_trusted():
    features = torch.randn(300, 32)
    assert spread(features) == pytest.approx(1, abs=0.03)
    assert spread(features + 3) == pytest.approx(1 / (1 + 3**2), abs=0.01)
    trusted, crowded = frozen_part(features).weight, frozen_part(features + 10).weight
    assert trusted > 1 > crowded and crowded < frozen_part(features + 10, gray=True).weight < trusted


def test_asymmetry_is_the_share_of_a_move_that_all_images_have_in_common():
    upright, noise = torch.randn(2, 64, 100)
    assert asymmetry(upright, upright + noise) == pytest.approx(0, abs=0.01)
    assert asymmetry(upright, upright + noise + 1) == pytest.approx(0.5, abs=0.03)
    assert asymmetry(upright, upright) == 0


@pytest.mark.parametrize("features", [torch.ones(20, 8), torch.randn(2, 8)], ids=["blank", "two"])
def test_degenerate_features_stay_finite(features):
    parts = fit_parts({"frozen": frozen_part(features[:, :4])}, features, 4, views=Views(np.arange(2), features[:2]))
    assert all(part(features).isfinite().all() for part in parts.values())
