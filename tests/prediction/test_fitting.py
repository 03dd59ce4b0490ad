"""The classifier, the choice of labels and the expected accuracy, on features whose classes are known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from support import new_encoder
from torch.nn.functional import normalize

from augwise.data.imageset import NO_LABEL, Labels
from augwise.prediction.classifier import Classifier
from augwise.prediction.fitting import Fit, measure
from augwise.prediction.probe import _SHARPNESS, Examples, log_loss
from augwise.prediction.selection import choose
from augwise.prediction.space import Space


def quick_fit(features, labels, chosen_by=None, parts=()):
    return Fit.of(Space(features, parts=parts), features, labels, chosen_by, repeats=1)


def blobs(count, shares, signal, dim=40, seed=0):
    random = np.random.RandomState(seed)
    codes = random.choice(len(shares), count, p=np.divide(shares, sum(shares)))
    return torch.from_numpy(signal * random.randn(len(shares), dim)[codes] + random.randn(count, dim)).float(), codes


def first(codes, count):
    names = tuple(map(str, range(codes.max() + 1)))
    return Labels(names, np.where(np.arange(len(codes)) < count, codes, NO_LABEL))


@pytest.mark.parametrize("grouped", [False, True])
def test_the_closed_form_is_a_ridge_regression_without_each_group(grouped):
    features, codes = blobs(24, [1, 1, 1], 0.5)
    groups = np.arange(24) // (4 if grouped else 1)
    examples = Examples.of(Space(features), features, first(codes, 24), np.arange(24), groups if grouped else None)
    points, outputs = np.column_stack([examples.unit, np.ones(24)]), np.zeros((24, 3))
    for group in set(groups):
        model = Ridge(0.3, fit_intercept=False).fit(points[groups != group], np.eye(3)[codes[groups != group]])
        outputs[groups == group] = model.predict(points[groups == group])
    losses = min((log_loss(each * torch.tensor(outputs), examples.targets) for each in _SHARPNESS), key=torch.sum)
    np.testing.assert_allclose(examples._left_out_losses(examples.unit, (0.3,))[0], losses, atol=1e-4)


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
    accuracy, expected = np.mean(said.numpy() == codes[300:]), fit.expected
    assert confidence.mean().item() == pytest.approx(accuracy, abs=0.06)
    assert any("largest class" in warning for warning in expected.warnings) == (signal == 0)
    caught = fit.probabilities[300:, 0][codes[300:] == 0] >= expected.catch["0"].threshold
    assert caught.double().mean() > 0.9


def test_the_interval_holds_the_truth_after_suggested_labels():
    held = []
    for seed in range(10):
        features, codes = blobs(500, [6, 3, 1], 0.1 * (seed % 5), seed=seed)
        labels, how = first(codes, 0), [""] * 500
        for _ in range(2):
            for image, way in choose(features, labels, np.arange(500), 40, chosen_by=how):
                labels.codes[image], how[image] = codes[image], way
        fit = quick_fit(features, labels, chosen_by=how)
        said = np.array(fit.classes, int)[fit.probabilities.argmax(dim=1)]
        held.append(fit.expected.low < np.mean((said == codes)[labels.codes == NO_LABEL]) < fit.expected.high)
    assert sum(held) >= 8


def test_parts_are_weighed_anew_only_when_the_labels_clearly_say_so():
    (useful, codes), parts = blobs(600, [1] * 4, 0.5), [("frozen", 40), ("specialist", 40)]
    noise, also_useful = torch.randn(600, 40), torch.randn(4, 40)[codes] * 0.5 + torch.randn(600, 40)

    def weights(frozen, specialist):
        return quick_fit(torch.cat([frozen, specialist], dim=1), first(codes, 150), parts=parts).examples.part_weights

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
    accuracy = np.mean((fit.probabilities.argmax(dim=1).numpy() == codes)[left])
    assert measure(features, labels).cross_validated.accuracy > accuracy + 0.1
    assert fit.expected.low < accuracy < fit.expected.high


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


def test_labels_that_lie_far_apart_do_not_make_every_new_image_familiar():
    features, codes = blobs(1200, [1] * 12, 3)
    one_of_each = np.isin(np.arange(1000), np.unique(codes, return_index=True)[1])
    fit = quick_fit(features[:1000], Labels(("a", "b"), np.where(one_of_each, codes[:1000] % 2, NO_LABEL)))
    classifier = Classifier.of(fit, new_encoder(), None)
    assert classifier.unfamiliar(blobs(200, [1] * 12, 3, seed=1)[0]).all()
    assert classifier.unfamiliar(features[1000:]).float().mean() < 0.06


def test_copies_are_not_suggested_twice_and_a_small_pool_is_used_up():
    features = torch.eye(8).repeat_interleave(10, dim=0)
    covering = [image // 10 for image, how in choose(features, None, np.arange(80), 8) if how == "coverage"]
    assert len(set(covering)) == len(covering) == 7
    assert sorted(image for image, _ in choose(torch.zeros(9, 4), None, np.arange(7), 20)) == list(range(7))
