import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.manifold import trustworthiness
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from support import QUICK, read, write_classes

import augwise
from augwise.classifiers.metrics import wilson
from augwise.report.figures import embedding_figures
from augwise.report.tsne import tsne
from augwise.report.verdict import change


def test_the_result_comes_first_and_nothing_is_fetched(trained):
    html = Path(trained.report).read_text()
    order = [f"{trained.knn:.1%}", "Sample views", "Training curves", "Map of the embeddings", "<h2>Nearest neighbours"]
    assert sorted(order, key=html.index) == order
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)"', html)} == {"data:", "#own-"}


def test_hostile_names_stay_text(tmp_path):
    data = write_classes(tmp_path / "<i>data", ("<script>alert(1)", '"><img onerror=x>'), 8)
    html = Path(augwise.train(data, tmp_path / "run", **QUICK).report).read_text()
    assert "&lt;script&gt;alert(1)" in html and not re.search("<script|<img onerror|<i>data", html)


@pytest.mark.parametrize(("right", "images"), [(0, 10), (7, 12), (4500, 5000)])
def test_the_interval_is_wilsons(right, images):
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert wilson(right / images, images) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_change_within_noise_is_not_called_a_gain():
    assert [change(0.7, 0.6, 50), change(0.7, 0.6, 1000), change(0.6, 0.7, 1000)] == [0, 1, -1]


def test_the_map_keeps_neighbours_together():
    features = torch.randn(6, 32).repeat(50, 1) + 0.4 * torch.randn(300, 32)
    assert trustworthiness(features, tsne(features), metric="cosine") > 0.95
    for few in (torch.ones(5, 8), torch.randn(1, 8), torch.randn(2, 8), torch.randn(5, 1)):
        assert np.isfinite(points := tsne(few)).all() and points.shape == (len(few), 2)


def test_points_beyond_the_fitted_sample_join_their_own_island(monkeypatch):
    monkeypatch.setattr("augwise.report.tsne._MOST_FITTED", 120)
    islands = np.arange(600) % 6
    points = tsne(torch.randn(6, 32)[islands] + 0.3 * torch.randn(600, 32))
    assert cross_val_score(KNeighborsClassifier(1), points, islands).mean() > 0.98
    assert len(np.unique(points, axis=0)) == 600


def test_the_mosaic_names_the_image_in_each_cell(folder):
    images, _ = read(folder)
    figures = embedding_figures(images, torch.randn(len(images), 8))
    mosaic = Image.open(io.BytesIO(base64.b64decode(figures.mosaic.partition(",")[2])))
    colours = np.asarray(mosaic.reduce(mosaic.width // len(figures.mosaic_paths)))
    for path, colour in zip(np.ravel(figures.mosaic_paths), colours.reshape(-1, 3), strict=True):
        assert path.startswith(("reds", "greens", "blues")[colour.argmax()]) if path else colour.min() > 250
