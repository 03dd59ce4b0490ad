import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from support import new_encoder, noise_images

import augwise
from augwise.anomaly import fitting
from augwise.anomaly.threshold import tolerance_bound
from augwise.embeddings.patches import _RIDGE, choose_layout, fit_distances, hottest_points
from augwise.progress import Progress
from augwise.sources import open_catalog


def test_one_centre_gives_the_mahalanobis_distance():
    patches = torch.randn(6, 5, 5, 4) * torch.tensor([1, 2, 3, 0.1]) + 7
    points = patches.flatten(0, 2).numpy()
    covariance = np.cov(points.T, ddof=0)
    covariance += _RIDGE * covariance.trace() / 4 * np.eye(4)
    expected = cdist(points, points.mean(axis=0, keepdims=True), "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(fit_distances(patches, np.arange(6), 1)(patches).ravel(), expected[:, 0], 1e-3)


def test_what_one_image_alone_has_gets_no_centre():
    patches = torch.randn(8, 16, 16, 3)
    patches[0, :8] += 50
    distances = fit_distances(patches, np.arange(8), 32)
    centres = distances.centres @ distances.whitening.inverse() + distances.mean
    assert len(centres) > 10 and centres.abs().max() < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "size", "correlation", "share"),
    [(32, 1, 0, 0.05), (32, 1, 0, 0.01), (8, 1, 0, 0.1), (120, 1, 0, 0.05), (4, 8, 0.5, 0.05), (16, 8, 0.5, 0.05)],
)
def test_the_threshold_holds_in_nine_fits_of_ten(groups, size, correlation, share, monkeypatch):
    monkeypatch.setattr("augwise.anomaly.threshold._SIMULATED_FITS", 1000)
    random = np.random.default_rng(0)
    scores = stats.gumbel_r(loc=1, scale=0.1)  # as the highest of many patches is
    fits = 300
    shared, own = random.normal(size=(fits, groups, 1)), random.normal(size=(fits, groups, size))
    draws = scores.ppf(stats.norm.cdf(correlation**0.5 * shared + (1 - correlation) ** 0.5 * own))
    bounds = [tolerance_bound(draw.ravel(), np.arange(groups).repeat(size), share) for draw in draws]
    true_shares = scores.sf([threshold for threshold, _ in bounds])
    assert 0.86 <= np.mean(true_shares <= share) <= 0.98
    assert 0.3 < np.mean(true_shares <= [expected.value for _, expected in bounds]) < 0.8


def test_among_enough_scores_the_threshold_is_wilks_order_statistic():
    count, rank = 200, 6
    share = stats.beta.ppf(0.9, rank, count + 1 - rank)
    threshold, expected = tolerance_bound(-np.arange(1.0, count + 1), np.arange(count), share)
    assert threshold == pytest.approx(-rank, abs=0.2)
    quantiles = stats.beta.ppf((0.1, 0.5, 0.9), rank, count + 1 - rank)
    assert (expected.low, expected.value, expected.high) == pytest.approx(quantiles, rel=0.05)


def test_scores_that_are_all_the_same_have_a_threshold():
    assert tolerance_bound(np.ones(8), np.arange(8) // 2, 0.05)[0] == 1


def test_folds_keep_groups_and_runs_of_files_together():
    quiet = Progress(quiet=True)
    assert fitting._folds([f"{index}.png" for index in range(8)], None, quiet).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len(set(fitting._folds([f"{index}/a.png" for index in range(8)], None, quiet))) == 4
    groups = np.array([5, 3, 5, 3, 9, 9])
    folds = fitting._folds(list("abcdef"), groups, quiet)
    assert ((folds[:, None] == folds) == (groups[:, None] == groups)).all()


@pytest.mark.parametrize(
    ("native", "shape", "tiles"),
    [((1260, 500), (560, 224), (1, 1)), ((256, 4096), (224, 3570), (1, 5)), ((900, 900), (336, 336), (1, 1))],
)
def test_the_layout_keeps_the_aspect_ratio(teacher, native, shape, tiles):
    layout = choose_layout(augwise.load(teacher), open_catalog(np.zeros((1, *native), np.uint8)))
    assert (layout.shape, layout.tiles) == (shape, tiles)


def test_a_model_of_one_size_gets_square_tiles_whose_patches_return_to_their_places():
    encoder = new_encoder("test_vit", size=160)
    encoder.backbone.patch_embed.strict_img_size = True
    layout = choose_layout(encoder, open_catalog(noise_images(1, 320, 480)), 320)
    assert (layout.tile, layout.tiles) == ((160, 160), (2, 3))
    images = torch.full((2, 3, 320, 480), 0.5)
    images[1, :, 176:192, 400:416] = torch.rand(3, 16, 16)
    with torch.no_grad():
        plain, marked = layout.patches(encoder, images)
    assert hottest_points((plain - marked).norm(dim=2)[None], np.array([[640, 960]])).tolist() == [[816, 368]]
