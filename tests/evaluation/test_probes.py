import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import read

import augwise
from augwise.classifiers.linear import LogisticProblem
from augwise.data.splits import probe_split
from augwise.evaluation.knn import knn_predict


@pytest.fixture(scope="module")
def problem():
    x, y = make_classification(900, 24, n_informative=10, n_classes=5, scale=None, random_state=0)
    x, y = torch.from_numpy(x).float(), torch.from_numpy(y)
    return x[:600], y[:600], x[600:]


@pytest.mark.parametrize("k", [1, 20, 200])
def test_knn_matches_scikit_learn(problem, k):
    bank, labels, queries = problem
    theirs = KNeighborsClassifier(k, weights=lambda distance: np.exp((1 - distance) / 0.1), metric="cosine")
    np.testing.assert_array_equal(knn_predict(bank, labels, queries, k), theirs.fit(bank, labels).predict(queries))


@pytest.mark.parametrize("penalty", [1.0, 1e-2, 1e-4])
def test_the_linear_probe_matches_scikit_learn(problem, penalty):
    features, labels, queries = problem
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (penalty * 600), tol=1e-8, max_iter=5000))
    expected = theirs.fit(features.double(), labels).predict_proba(queries.double())
    found = LogisticProblem(features, labels).solve(penalty).logits(queries).softmax(dim=1)
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_no_choice_is_made_on_the_test_images(folder):
    images, _ = read(folder)
    split = probe_split(images, images.target)
    assert sorted([*split.tune_fit, *split.tune]) == sorted(split.fit)
    assert len(split.tune) and not set(split.fit) & set(split.test)


def test_probing_changes_no_weight_no_statistic_and_no_mode(folder, trained):
    encoder = augwise.load(trained.out).train()
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    result = augwise.evaluate(encoder, folder, quiet=True)
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in encoder.modules())
    assert (result.knn, result.linear, result.untrained) == (trained.knn, trained.linear, trained.untrained)


def test_with_fewer_images_than_features_the_linear_probe_still_matches_scikit_learn(problem):
    features, labels, queries = problem[0][:20], problem[1][:20], problem[2]
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (0.1 * 20), tol=1e-8, max_iter=5000))
    expected = theirs.fit(features.double(), labels).predict_proba(queries.double())
    np.testing.assert_allclose(
        LogisticProblem(features, labels).solve(0.1).logits(queries).softmax(1), expected, atol=5e-3
    )
