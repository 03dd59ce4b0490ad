import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.manifold import trustworthiness
from support import QUICK, write_classes

import augwise
from augwise.evaluation.intervals import wilson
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
    assert np.isfinite(tsne(torch.ones(5, 8))).all()
