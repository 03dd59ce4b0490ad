import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from support import new_encoder, noise_images

import augwise
from augwise.anomaly import fitting
from augwise.anomaly.detector import DetectorInfo
from augwise.embeddings import patch_clusters
from augwise.embeddings.maps import hottest_points
from augwise.embeddings.patches import choose_layout
from augwise.progress import Progress
from augwise.sources import open_catalog


def test_one_centre_gives_the_mahalanobis_distance():
    patches = torch.randn(6, 5, 5, 4) * torch.tensor([1, 2, 3, 0.1]) + 7
    points = patches.flatten(0, 2).numpy()
    covariance = np.cov(points.T, ddof=0)
    covariance += patch_clusters._RIDGE * covariance.trace() / 4 * np.eye(4)
    expected = cdist(points, points.mean(axis=0, keepdims=True), "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(
        patch_clusters.fit_distances(patches, np.arange(6), 1)(patches).ravel(), expected[:, 0], 1e-3
    )


def test_what_one_image_alone_has_gets_no_centre():
    patches = torch.randn(8, 16, 16, 3)
    patches[0, :8] += 50
    distances = patch_clusters.fit_distances(patches, np.arange(8), 32)
    centres = distances.centres @ distances.whitening.inverse() + distances.mean
    assert len(centres) > 10 and centres.abs().max() < 10


@pytest.mark.parametrize(("count", "share"), [(32, 0.05), (32, 0.01), (200, 0.05), (8, 0.1)])
def test_the_threshold_gives_about_the_false_alarms_asked_for(count, share):
    random = np.random.default_rng(0)
    draws = np.sort(random.exponential(size=(400, count)))
    limits = [DetectorInfo.model_construct(left_out_scores=each, false_alarms=share).threshold for each in draws]
    assert 0.6 * share < np.exp(-np.array(limits)).mean() < 1.4 * share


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
