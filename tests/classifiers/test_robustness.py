"""Views, thresholds and sites, on features whose classes are known."""

import numpy as np
import pytest
import torch
from blobs import blobs, first

from augwise.classifiers.changes import _choose
from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.results import CrossValidation
from augwise.classifiers.sites import score_sites
from augwise.classifiers.thresholds import NO_THRESHOLD, decide
from augwise.classifiers.training_set import Views
from augwise.data.imageset import Labels
from augwise.report.tables import confusion_table


def views_of(features, rows, moves):
    shifted = torch.cat([features[rows] + move for move in moves.values()])
    return Views(shifted, np.tile(rows, len(moves)), np.repeat(list(moves), len(rows)))


@pytest.mark.parametrize("labels", [60, 450])
def test_a_change_is_learnt_unless_it_turns_one_class_into_the_other(labels):
    features, codes = blobs(900, [1, 1], 0.6)
    tint = features[codes == 1].mean(dim=0) - features[codes == 0].mean(dim=0)
    aside = torch.randn(40)
    lamp = 0.7 * tint + 1.5 * (aside - aside @ tint / (tint @ tint) * tint)
    views = views_of(features, np.arange(60), {"tint": tint, "lamp": lamp})
    plain = FewLabelClassifier(repeats=1).fit(features, first(codes, labels))
    robust = FewLabelClassifier(repeats=1).fit(features, first(codes, labels), views=views)

    def accuracy(classifier, move):
        return np.mean(classifier.predict((features + move)[450:]).astype(int) == codes[450:])

    assert robust.changes_["lamp"].learnt and not robust.changes_["tint"].learnt
    assert accuracy(robust, 0) > accuracy(plain, 0) - 0.02
    assert accuracy(robust, lamp) > accuracy(plain, lamp) + 0.1
    for name, move in (("tint", tint), ("lamp", lamp)):
        assert robust.changes_[name].accuracy == pytest.approx(accuracy(robust, move), abs=0.1)


def test_a_view_stays_in_its_images_fold():
    """Otherwise its copies would give every label away, though there is nothing to learn."""
    features, codes = blobs(60, [1, 1], 0.0, dim=200)
    views = views_of(features, np.arange(60), {name: 0.01 * torch.randn(200) for name in "abc"})
    classifier = FewLabelClassifier(repeats=1).fit(features, first(codes, 60), views=views)
    assert max(classifier.expected_.accuracy, *(each.accuracy for each in classifier.changes_.values())) < 0.7


def test_views_go_to_rare_classes_and_new_labels_displace_few():
    digests = np.random.RandomState(0).randint(0, 2**62, 330)
    classes = (np.arange(330) % 30 == 0).astype(int)
    before = _choose(digests[:300], classes[:300], "darker", 64)
    after = _choose(digests, classes, "darker", 64)
    assert len(before) == len(after) == 64 and classes[before].sum() == 10
    assert set(after) - set(before) <= set(range(300, 330)) and len(set(after) - set(before)) < 12


def test_thresholds_decide_as_the_rule_says():
    random = torch.Generator().manual_seed(0)
    probabilities = (2 * torch.randn(300, 4, generator=random)).softmax(dim=1)
    for limits in ([0.1, NO_THRESHOLD, 0.8, NO_THRESHOLD], [0.2, 0.05, NO_THRESHOLD, NO_THRESHOLD], [0.6] * 4):
        expected = []
        for row in probabilities.tolist():
            reached = [place for place in range(4) if 0 <= limits[place] <= row[place]]
            free = [place for place in range(4) if limits[place] < 0]
            expected.append(max(reached or free or range(4), key=row.__getitem__))
        assert decide(probabilities, False, torch.tensor(limits)).tolist() == expected
        findings = probabilities >= torch.tensor([limit if limit >= 0 else 0.5 for limit in limits])
        assert torch.equal(decide(probabilities, True, torch.tensor(limits)), findings)


def test_the_intervals_of_misses_and_false_alarms_hold_and_so_does_the_accuracy_of_the_surest():
    held, accurate = [], []
    for seed in range(6):
        features, codes = blobs(1500, [1, 4], 0.3, seed=seed)
        classifier = FewLabelClassifier(repeats=1).fit(features, first(codes, 150))
        probabilities, truth = classifier.label_distributions_[150:], codes[150:]
        for point in classifier.error_rates_.operating_points(0):
            reached = probabilities[:, 0] >= point.threshold
            held.append(point.misses.low <= 1 - reached[truth == 0].mean() <= point.misses.high)
            held.append(point.false_alarms.low <= reached[truth == 1].mean() <= point.false_alarms.high)
        for each in classifier.automatic_shares_[9::10]:
            kept = probabilities.max(axis=1) >= each.confidence
            accurate.append((probabilities.argmax(axis=1) == truth)[kept].mean() >= each.low)
    assert np.mean(held) > 0.9 and np.mean(accurate) > 0.9


@pytest.mark.parametrize("confounded", [False, True])
def test_a_site_that_gives_the_class_away_is_found_and_scores_low_when_left_out(confounded):
    features, codes = blobs(240, [1, 1], 0.0 if confounded else 0.8)
    random = np.random.RandomState(1)
    sites = 2 * np.where(random.rand(240) < (0.9 if confounded else 0.5), codes, 1 - codes) + np.arange(240) % 2
    features += torch.from_numpy(random.randn(4, 40)[sites]).float()
    classifier = FewLabelClassifier(repeats=1).fit(features, first(codes, 240), sites)
    found = score_sites(classifier, Labels(tuple("wxyz"), sites))
    assert found.confounded == confounded and list(found.accuracy) == list("wxyz")
    assert (np.mean([each.accuracy for each in found.accuracy.values()]) < 0.7) == confounded
    assert score_sites(classifier, Labels(tuple(map(str, range(60))), np.arange(240) // 4)) is None


def test_among_many_classes_the_most_confused_pairs_are_listed():
    counts = 5 * np.eye(30)
    counts[3, 7], counts[9, 2] = 4, 1
    names = [f"c{place}" for place in range(30)]
    folded = CrossValidation(images=155, folds=5, repeats=1, accuracy={}, classes=names, confusion=counts.tolist())
    rows = {name: cell.text for name, (cell,) in confusion_table(folded).rows.items()}
    assert list(rows.items()) == [("c3, predicted as c7", "4 of 9"), ("c9, predicted as c2", "1 of 6")]
