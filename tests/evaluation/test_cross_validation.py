import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from augwise.classifiers import metrics
from augwise.classifiers.linear import LogisticProblem
from augwise.embeddings import chunks
from augwise.evaluation import knn
from augwise.evaluation.cross_validation import Folded
from augwise.evaluation.multilabel import cross_validated_scores, multilabel_probe, multilabel_scores

X, Y = make_classification(240, 12, n_informative=6, n_classes=3, weights=[0.6, 0.3], random_state=0)
FEATURES, CODES = torch.from_numpy(X).float(), torch.from_numpy(Y)


def test_every_score_is_scikit_learns_on_the_same_folds():
    folded = Folded(FEATURES, CODES, np.arange(240) // 3, "abc")
    found, model = folded.summary(["linear"]), make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8))
    repeats = [
        cross_val_predict(model, X, Y, cv=PredefinedSplit(f), method="predict_proba") for f in folded.assignments
    ]
    assert len({tuple(each) for each in folded.assignments}) == found.repeats == 3

    def mean(score):
        return np.mean([score(Y, each.argmax(axis=1)) for each in repeats], axis=0)

    assert found.accuracy["linear"].accuracy == pytest.approx(mean(reference.accuracy_score), abs=0.002)
    assert found.balanced_accuracy.value == pytest.approx(mean(reference.balanced_accuracy_score), abs=0.005)
    np.testing.assert_allclose(found.confusion, mean(reference.confusion_matrix), atol=0.4)
    area = np.mean([reference.roc_auc_score(Y, each, multi_class="ovr") for each in repeats])
    assert found.auroc.low < found.auroc.value == pytest.approx(area, abs=0.001) and area < found.auroc.high


def test_weighted_scores_with_ties_are_scikit_learns():
    truth, scores = Y % 2, (X[:, 0] > 0) * 0.5 + (X[:, 1] > 0) * 0.25
    weights = metrics.bootstrap_weights(np.arange(240) // 4)[:20]
    areas = metrics.auroc(scores[:, None], truth[:, None] == 1, weights)
    resorted = np.array([reference.roc_auc_score(truth, scores, sample_weight=w) for w in weights])
    assert areas[0] == pytest.approx(resorted[0]) and np.std(areas - resorted) < 0.2 * np.std(resorted)
    expected = [reference.balanced_accuracy_score(truth, scores > 0.3, sample_weight=w) for w in weights]
    np.testing.assert_allclose(metrics.balanced_accuracy(scores > 0.3, truth, weights), expected)


def test_the_multilabel_probe_and_its_scores_are_scikit_learns():
    present = np.stack([Y == 0, X[:, 1] + X[:, 2] > 2, np.zeros(240, bool)], axis=1)
    logits = multilabel_probe(FEATURES[:120], torch.from_numpy(present[:120])).logits(FEATURES[120:])
    found = multilabel_scores(logits, torch.from_numpy(present[120:]), "abc")
    for place, name in enumerate("ab"):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-8)).fit(X[:120], present[:120, place])
        np.testing.assert_allclose(logits[:, place].sigmoid(), model.predict_proba(X[120:])[:, 1], atol=5e-3)
        scores, pair = found.findings[name], (present[120:, place], logits[:, place])
        assert scores.auroc.value == pytest.approx(reference.roc_auc_score(*pair))
        assert scores.average_precision == pytest.approx(reference.average_precision_score(*pair))
    assert found.auroc == pytest.approx(reference.roc_auc_score(present[120:, :2], logits[:, :2]))
    assert found.findings["c"].auroc is None
    folded = cross_validated_scores(FEATURES, torch.from_numpy(present), "abc")
    assert folded.auroc == pytest.approx(found.auroc, abs=0.05)


def test_mapped_features_in_chunks_give_the_same_probes(monkeypatch):
    def probes():
        bank = chunks.rows_of(FEATURES, np.arange(200))
        logits = LogisticProblem(bank, CODES[:200]).solve(0.01).logits(FEATURES[200:])
        return logits, knn.nearest(FEATURES[200:], bank, 20), knn.nearest_centre(bank, CODES[:200], FEATURES[200:])

    whole = probes()
    for name in ("embeddings.chunks.ROWS", "evaluation.knn.ROWS", "evaluation.knn._QUERIES_AT_ONCE"):
        monkeypatch.setattr(f"augwise.{name}", 17)
    monkeypatch.setattr("augwise.storage.scratch._LARGEST_IN_MEMORY", 0)
    torch.testing.assert_close(probes(), whole, atol=0.01, rtol=0)
