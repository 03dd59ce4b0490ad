import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.datasets import make_classification

from augwise.classifiers import metrics
from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.linear import LogisticProblem
from augwise.classifiers.validation import validate
from augwise.data.imageset import Labels
from augwise.data.neighbours import nearest
from augwise.data.splits import ProbeSplit
from augwise.embeddings import chunks
from augwise.evaluation import knn
from augwise.evaluation.scores import Task

X, Y = make_classification(240, 12, n_informative=6, n_classes=3, weights=[0.6, 0.3], random_state=0)
FEATURES, CODES = torch.from_numpy(X).float(), torch.from_numpy(Y)


def test_every_score_is_scikit_learns_of_the_same_predictions():
    held_out = fit_labels(FEATURES[:90], Labels(tuple("abc"), Y[:90]), np.arange(90) // 3).evidence
    found, truth = validate(held_out).cross_validation, Y[:90]
    repeats = held_out.logits.softmax(dim=2).transpose(0, 1).numpy()
    assert len({each.tobytes() for each in repeats}) == found.repeats == 3

    def mean(score):
        return np.mean([score(truth, each.argmax(axis=1)) for each in repeats])

    assert found.accuracy["linear"].accuracy == pytest.approx(mean(reference.accuracy_score))
    assert found.balanced_accuracy.value == pytest.approx(mean(reference.balanced_accuracy_score))
    assert found.confusion == reference.confusion_matrix(truth, repeats.mean(axis=0).argmax(axis=1)).tolist()
    area = np.mean([reference.roc_auc_score(truth, each, multi_class="ovr") for each in repeats])
    assert found.auroc.low < found.auroc.value == pytest.approx(area, abs=0.001) and area < found.auroc.high


@pytest.mark.parametrize("way", ["random", "uncertain"])
def test_a_few_label_score_is_the_classifiers_and_allows_for_suggested_labels(way):
    labels, chosen_by = Labels(tuple("abc"), np.where(np.arange(240) < 60, Y, -1)), [way] * 240
    split = ProbeSplit(np.arange(48), np.arange(48, 60), np.arange(40), np.arange(40, 48), held_out=True)
    found = Task(FEATURES, labels, split, chosen_by=chosen_by).scored(["linear"], 1)[0].linear
    own = validate(fit_labels(FEATURES, labels, chosen_by=chosen_by).evidence)
    assert found == (own.cross_validation.accuracy["linear"] if way == "random" else own.expected).accuracy


def test_weighted_scores_with_ties_are_scikit_learns():
    truth, scores = Y % 2, (X[:, 0] > 0) * 0.5 + (X[:, 1] > 0) * 0.25
    weights = metrics.bootstrap_weights(np.arange(240) // 4)[:20]
    areas = metrics.auroc(scores[:, None], truth[:, None] == 1, weights)
    resorted = np.array([reference.roc_auc_score(truth, scores, sample_weight=w) for w in weights])
    assert areas[0] == pytest.approx(resorted[0]) and np.std(areas - resorted) < 0.2 * np.std(resorted)
    expected = [reference.balanced_accuracy_score(truth, scores > 0.3, sample_weight=w) for w in weights]
    np.testing.assert_allclose(metrics.balanced_accuracy(scores > 0.3, truth, weights), expected)


def test_the_multilabel_scores_are_scikit_learns():
    present = np.stack([Y == 0, X[:, 1] + X[:, 2] > 2, np.zeros(240, bool)], axis=1)
    logits = FewLabelClassifier(repeats=1).fit(X[:120], present[:120]).predict_proba(FEATURES[120:])
    found = metrics.multilabel_scores(torch.from_numpy(logits), torch.from_numpy(present[120:]), "abc")
    for place, name in enumerate("ab"):
        scores, pair = found.findings[name], (present[120:, place], logits[:, place])
        assert scores.auroc.value == pytest.approx(reference.roc_auc_score(*pair))
        assert scores.average_precision == pytest.approx(reference.average_precision_score(*pair))
    assert found.auroc == pytest.approx(reference.roc_auc_score(present[120:, :2], logits[:, :2]))
    assert found.findings["c"].auroc is None


def test_mapped_features_in_chunks_give_the_same_probes(monkeypatch):
    def probes():
        bank = chunks.rows_of(FEATURES, np.arange(200))
        logits = LogisticProblem(bank, CODES[:200]).solve(0.01).logits(FEATURES[200:])
        return logits, nearest(FEATURES[200:], bank, 20), knn.nearest_centre(bank, CODES[:200], FEATURES[200:])

    whole = probes()
    for name in ("embeddings.chunks.ROWS", "evaluation.knn.ROWS", "data.neighbours._QUERIES_AT_ONCE"):
        monkeypatch.setattr(f"augwise.{name}", 17)
    monkeypatch.setattr("augwise.storage.scratch._LARGEST_IN_MEMORY", 0)
    torch.testing.assert_close(probes(), whole, atol=0.01, rtol=0)
