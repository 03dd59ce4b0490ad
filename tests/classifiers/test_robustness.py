"""Views, thresholds and sites, on features whose classes are known."""

from functools import partial

import numpy as np
import pytest
import torch
from blobs import blobs, first
from sklearn.metrics import confusion_matrix

from augwise.classifiers.changes import _choose
from augwise.classifiers.evidence import Evidence
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.results import CrossValidation
from augwise.classifiers.targets import CLASSES, FINDINGS, NO_THRESHOLD
from augwise.classifiers.training_set import Views
from augwise.classifiers.validation import changes_of, expected_of, validate
from augwise.data.imageset import Labels
from augwise.report.tables import confusion_table

quick_fit = partial(fit_labels, repeats=1)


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
    plain = quick_fit(features, first(codes, labels))
    robust = quick_fit(features, first(codes, labels), views=views)

    def accuracy(classifier, move):
        return np.mean(classifier.answers((features + move)[450:]).numpy() == codes[450:])

    changes = changes_of(robust.evidence)
    assert changes["lamp"].learnt and not changes["tint"].learnt
    assert accuracy(robust, 0) > accuracy(plain, 0) - 0.02
    assert accuracy(robust, lamp) > accuracy(plain, lamp) + 0.1
    for name, move in (("tint", tint), ("lamp", lamp)):
        assert changes[name].accuracy == pytest.approx(accuracy(robust, move), abs=0.1)


def test_a_view_stays_in_its_images_fold():
    """Otherwise its copies would give every label away, though there is nothing to learn."""
    features, codes = blobs(60, [1, 1], 0.0, dim=200)
    views = views_of(features, np.arange(60), {name: 0.01 * torch.randn(200) for name in "abc"})
    classifier = quick_fit(features, first(codes, 60), views=views)
    found = validate(classifier.evidence)
    assert max(found.expected.accuracy, *found.robustness.values()) < 0.7
    assert not any(each.withstood for each in found.changes.values())  # it is no better than guessing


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
        assert CLASSES.decide(probabilities, torch.tensor(limits)).tolist() == expected
        findings = probabilities >= torch.tensor([limit if limit >= 0 else 0.5 for limit in limits])
        assert torch.equal(FINDINGS.decide(probabilities, torch.tensor(limits)), findings)


def test_the_intervals_of_misses_and_false_alarms_hold_and_so_does_the_accuracy_of_the_surest():
    held, accurate = [], []
    for seed in range(6):
        features, codes = blobs(1500, [1, 4], 0.3, seed=seed)
        classifier = quick_fit(features, first(codes, 150))
        probabilities, truth = classifier.probabilities.numpy()[150:], codes[150:]
        found = validate(classifier.evidence)
        for point in found.operating_points["0"]:
            reached = probabilities[:, 0] >= point.threshold
            held.append(point.misses.low <= 1 - reached[truth == 0].mean() <= point.misses.high)
            held.append(point.false_alarms.low <= reached[truth == 1].mean() <= point.false_alarms.high)
        for each in found.automatic_shares[9::10]:
            kept = probabilities.max(axis=1) >= each.confidence
            accurate.append((probabilities.argmax(axis=1) == truth)[kept].mean() >= each.low)
    assert np.mean(held) > 0.9 and np.mean(accurate) > 0.9


@pytest.mark.parametrize("confounded", [False, True])
def test_a_site_that_gives_the_class_away_is_found_and_scores_low_when_left_out(confounded):
    features, codes = blobs(240, [1, 1], 0.0 if confounded else 0.8)
    random = np.random.RandomState(1)
    sites = 2 * np.where(random.rand(240) < (0.9 if confounded else 0.5), codes, 1 - codes) + np.arange(240) % 2
    features += torch.from_numpy(random.randn(4, 40)[sites]).float()
    classifier = quick_fit(features, first(codes, 240), sites, sites=Labels(tuple("wxyz"), sites))
    found = validate(classifier.evidence).sites
    assert found.confounded == confounded and list(found.named("wxyz").accuracy) == list("wxyz")
    assert list(found.accuracy) == ["group 1", "group 2", "group 3", "group 4"]
    assert (np.mean([each.accuracy for each in found.accuracy.values()]) < 0.7) == confounded
    patients = Labels(tuple(map(str, range(60))), np.arange(240) // 4)
    assert validate(quick_fit(features, first(codes, 240), sites=patients).evidence).sites is None


def test_a_change_that_hides_a_rare_class_is_costly_though_the_accuracy_hardly_moves():
    features, codes = blobs(400, [24, 1], 1.0)
    rows = np.concatenate([np.flatnonzero(codes == 0)[:50], np.flatnonzero(codes == 1)])
    hidden = np.where((codes[rows] == 1) & (np.arange(len(rows)) % 2 == 0), np.flatnonzero(codes == 0)[-1], rows)
    views = Views(features[np.concatenate([hidden, rows])], np.tile(rows, 2), np.repeat(["blur", "none"], len(rows)))
    changes = changes_of(quick_fit(features, first(codes, 400), views=views).evidence)
    blur = changes["blur"]
    assert blur.cost < 0.05 and blur.verdict == "costly" and blur.worst_class == "1"
    assert 0 < blur.worst_cost.low < 0.5 < blur.worst_cost.high
    assert changes["none"].withstood and changes["none"].low < 0 < changes["none"].high


def test_every_figure_is_of_the_answers_under_the_thresholds_also_once_it_is_stored():
    features, codes = blobs(1500, [4, 1], 0.3)
    views = views_of(features, np.arange(150), {"none": 0})
    fit = quick_fit(features, first(codes, 150), chosen_by=["random", "Dr Who"] * 750, views=views)
    info, tensors = fit.evidence.stored()
    found = validate(fit.evidence, {"1": 0.02})
    assert found == validate(Evidence.restored(info, tensors), {"1": 0.02}) and "Who" not in info.model_dump_json()

    flagged = fit.probabilities[:, 1].numpy() >= 0.02
    assert found.cross_validation.confusion == confusion_matrix(codes[:150], flagged[:150]).tolist()
    assert found.cross_validation.accuracy["linear"].accuracy == np.mean(flagged[:150] == codes[:150])
    right = np.mean(flagged[150:] == codes[150:])
    assert found.expected.low < right < found.expected.high < expected_of(fit.evidence).accuracy
    assert found.robustness["none"] == pytest.approx(found.expected.accuracy)
    surest = [each.automatic_shares[3].accuracy for each in (found, validate(fit.evidence))]
    assert surest[0] == pytest.approx(surest[1])


@pytest.mark.parametrize("names, first_tabled", [(("good", "defect"), "defect"), (("oak", "ash"), "oak")])
def test_the_table_is_for_the_faulty_or_else_the_rarer_class_and_meets_the_usual_aim(names, first_tabled):
    features, codes = blobs(400, [1, 2], 0.3)
    found = validate(quick_fit(features, Labels(names, first(codes, 90).codes)).evidence)
    assert next(iter(found.operating_points)) == first_tabled
    rows = {point.threshold: point for point in found.operating_points[first_tabled]}
    assert rows[found.expected.catch[first_tabled].threshold].misses.value <= 0.05


def test_more_labels_help_where_a_rare_class_is_often_missed():
    features, codes = blobs(1500, [30, 30, 1], 1.0)
    assert expected_of(quick_fit(features, first(codes, 400)).evidence).more_labels_help == "unlikely"
    features[codes == 2] = features[codes == 0][-(codes == 2).sum() :] + torch.randn(int((codes == 2).sum()), 40)
    expected = expected_of(quick_fit(features, first(codes, 400)).evidence)
    assert expected.unsettled < 0.03 and expected.more_labels_help == "likely" and expected.often_missed == ["2"]


def test_among_many_classes_the_most_confused_pairs_are_listed():
    counts = 5 * np.eye(30)
    counts[3, 7], counts[9, 2] = 4, 1
    names = [f"c{place}" for place in range(30)]
    folded = CrossValidation(images=155, folds=5, repeats=1, accuracy={}, classes=names, confusion=counts.tolist())
    rows = {name: cell.text for name, (cell,) in confusion_table(folded).rows.items()}
    assert list(rows.items()) == [("c3, predicted as c7", "4 of 9"), ("c9, predicted as c2", "1 of 6")]
