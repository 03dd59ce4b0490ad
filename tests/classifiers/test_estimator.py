"""The classifier, the choice of labels and the expected accuracy, on features whose classes are known."""

import numpy as np
import pytest
import torch
from blobs import blobs, first
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch.nn.functional import normalize

from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.fitting import TooFewLabelsError, fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.scoring import measure
from augwise.classifiers.validation import expected_of
from augwise.data.imageset import NO_LABEL, Labels
from augwise.embeddings.cache import CachedModel, EmbeddingCache
from augwise.prediction.selection import choose
from augwise.progress import Progress


def quick_fit(features, labels, chosen_by=None, parts=()):
    metric = NeighbourMetric(features, parts=parts)
    return fit_labels(features, labels, None, chosen_by, metric=metric, repeats=1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_estimator_checks():
    waived = {"check_classifiers_classes": "-1 means no label"}
    results = check_estimator(FewLabelClassifier(repeats=1), expected_failed_checks=waived)
    assert sum(result["status"] == "passed" for result in results) > 45


def test_arrays_take_minus_one_for_no_label_whatever_the_classes_are():
    features, codes = blobs(200, [1, 1], 1.0)
    names = np.array(["crack", "good"], dtype=object)[codes]
    for truth in (codes + 5, names, np.stack([codes, 1 - codes, 0 * codes], axis=1)):
        given = truth.copy()
        given[30:] = -1
        classifier = FewLabelClassifier(repeats=1).fit(features.numpy(), given.tolist())
        assert (classifier.predict(features[30:]) == truth[30:]).mean() > 0.97
        assert classifier.score(features, given) == 1 and classifier.expected_.random_labels == 30
    pipeline = make_pipeline(StandardScaler(), FewLabelClassifier(repeats=1))
    assert cross_val_score(pipeline, features.numpy(), names, cv=2, scoring="roc_auc").min() > 0.99


def test_a_refusal_names_its_own_cause():
    features, codes = blobs(20, [1, 1], 1.0)
    for labels, groups, cause in (
        (0 * codes, None, "one class"),
        (codes, [7] * 20, "one group"),
        (0 * codes - 1, None, "no label"),
    ):
        with pytest.raises(TooFewLabelsError, match=cause):
            FewLabelClassifier().fit(features, labels, groups)


@pytest.mark.parametrize("count", [50, 700])
def test_it_is_as_accurate_as_scikit_learns_logistic_regression(count):
    features, codes = blobs(1500, [1] * 5, 0.45)
    unit = normalize(features - features.mean(dim=0))
    theirs = LogisticRegression(C=30).fit(unit[:count], codes[:count]).score(unit[800:], codes[800:])
    shown = np.where((np.arange(1500) < count) | (np.arange(1500) >= 800), codes, NO_LABEL)
    assert measure(features, Labels(tuple("abcde"), shown), test=np.arange(800, 1500)).test.accuracy >= theirs


@pytest.mark.parametrize("signal", [0.0, 0.2, 0.4])
def test_confidence_warnings_and_thresholds_hold_on_the_unlabelled_images(signal):
    features, codes = blobs(1500, [1] * 4, signal)
    fit = quick_fit(features, first(codes, 300))
    confidence, said = fit.probabilities[300:].max(dim=1)
    accuracy, expected = np.mean(said.numpy() == codes[300:]), expected_of(fit.evidence)
    assert confidence.mean().item() == pytest.approx(accuracy, abs=0.06)
    assert any("largest class" in warning for warning in expected.warnings) == (signal == 0)
    caught = fit.probabilities.numpy()[300:, 0][codes[300:] == 0] >= expected.catch["0"].threshold
    assert caught.mean() > 0.9


def test_the_interval_holds_the_truth_after_suggested_labels():
    held = []
    for seed in range(10):
        features, codes = blobs(500, [6, 3, 1], 0.1 * (seed % 5), seed=seed)
        labels, how = first(codes, 0), [""] * 500
        for _ in range(2):
            for image, way in choose(features, labels, np.arange(500), 40, chosen_by=how):
                labels.codes[image], how[image] = codes[image], way
        fit = quick_fit(features, labels, chosen_by=how)
        said = np.array(fit.classes, int)[fit.probabilities.numpy().argmax(axis=1)]
        held.append(
            expected_of(fit.evidence).low
            < np.mean((said == codes)[labels.codes == NO_LABEL])
            < expected_of(fit.evidence).high
        )
    assert sum(held) >= 8


def test_parts_are_weighed_anew_only_when_the_labels_clearly_say_so():
    (useful, codes), parts = blobs(600, [1] * 4, 0.5), [("frozen", 40), ("specialist", 40)]
    noise, also_useful = torch.randn(600, 40), torch.randn(4, 40)[codes] * 0.5 + torch.randn(600, 40)

    def weights(frozen, specialist):
        fit = quick_fit(torch.cat([frozen, specialist], dim=1), first(codes, 150), parts=parts)
        return tuple(fit.part_weights.values())

    assert weights(useful, 3 * noise) == (1, 0) and weights(noise, useful / 2) == (1, 2)
    assert weights(useful, also_useful) == (1, 1)


def test_no_choice_flatters_cross_validation_where_there_is_nothing_to_learn():
    found = []
    for seed in range(4):
        features, codes = blobs(60, [1, 1], 0.0, seed=seed)
        found.append(measure(features, first(codes, 60), parts=[("a", 20), ("b", 20)]).cross_validated.accuracy)
    assert np.mean(found) < 0.56


def test_labels_confirmed_in_a_grid_do_not_flatter_the_figure():
    features, codes = blobs(1200, [1] * 3, 0.25)
    labels = first(codes, 100)
    before = quick_fit(features, labels)
    confidence, said = before.probabilities.max(dim=1)
    confirmed = 100 + (confidence * (said == torch.from_numpy(codes)))[100:].topk(200).indices.numpy()
    labels.codes[confirmed] = codes[confirmed]
    fit = quick_fit(features, labels, chosen_by=np.where(np.arange(1200) < 100, "random", "grid").tolist())
    left = labels.codes == NO_LABEL
    accuracy = np.mean((fit.probabilities.numpy().argmax(axis=1) == codes)[left])
    assert measure(features, labels).cross_validated.accuracy > accuracy + 0.1
    assert expected_of(fit.evidence).low < accuracy < expected_of(fit.evidence).high


def test_suggestions_find_a_rare_class_and_keep_a_random_share_one_image_at_a_time():
    features, codes = blobs(600, [49, 49, 2], 1.5)
    labels, how = first(codes, 0), [""] * 600
    for _ in range(30):
        ((image, how[image]),) = choose(features, labels, np.arange(600), 1, chosen_by=how)
        labels.codes[image] = codes[image]
        assert (labels.codes != NO_LABEL).sum() != 6 or set(labels.codes) == {NO_LABEL, 0, 1, 2}
    assert (labels.codes != NO_LABEL).sum() == 30 and how.count("random") == 6 and "uncertain" in how


def test_while_all_labels_are_of_one_class_the_strangest_images_are_suggested():
    features = 1 + 0.1 * torch.randn(400, 16, generator=torch.Generator().manual_seed(0))
    features[-2:, :4] -= 1
    labels = Labels(["good"], np.where(np.arange(400) < 20, 0, NO_LABEL))
    choices = choose(features, labels, np.arange(400), 5)
    assert {image for image, how in choices if how == "rare"} == {398, 399} and len(set(choices)) == 5


def test_copies_are_not_suggested_twice_and_a_small_pool_is_used_up():
    features = torch.eye(8).repeat_interleave(10, dim=0)
    covering = [image // 10 for image, how in choose(features, None, np.arange(80), 8) if how == "coverage"]
    assert len(set(covering)) == len(covering) == 7
    assert sorted(image for image, _ in choose(torch.zeros(9, 4), None, np.arange(7), 20)) == list(range(7))


def test_a_cached_map_is_the_one_that_was_learnt_and_only_for_the_same_images(monkeypatch):
    cache = EmbeddingCache("test", CachedModel(model="test", size=16), Progress(quiet=True))
    features, others = blobs(200, [1, 1], 1.0)[0], blobs(200, [1, 1], 1.0, seed=1)[0]
    learnt = NeighbourMetric(features, cache=cache).maps((1.0,))[0]
    for each, groups in ((others, None), (features, np.arange(200) // 20)):
        assert not torch.equal(NeighbourMetric(each, groups=groups, cache=cache).maps((1.0,))[0], learnt)
    monkeypatch.delattr("augwise.classifiers.metric._neighbour_map")
    assert torch.equal(NeighbourMetric(features, cache=cache).maps((1.0,))[0], learnt)


def test_a_few_images_with_many_constant_features_can_be_fitted():
    features, codes = blobs(18, [1, 1], 1.0, dim=512)
    features[:, np.random.RandomState(0).rand(512) < 0.7] = 0
    assert (FewLabelClassifier(repeats=1).fit(features, codes).predict(features) == codes).all()
