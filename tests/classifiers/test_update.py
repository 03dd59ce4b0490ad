import numpy as np
import pytest
import torch
from blobs import blobs, first

from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.offsets import logit_offsets
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.update import Prior, UpdatedClassifier, _ridge_solver, spread_of
from augwise.data.imageset import Findings, Labels


def saved_from(features, labels):
    fit = FewLabelClassifier(repeats=1).fit(features, labels)
    count = len(fit.labelled_rows_)
    info = ClassifierInfo(**dict(fit.validation()), classes=fit.classes_.tolist(), encoder="", labels=count)
    return Classifier(info, fit.probe_.weight, fit.probe_.bias, fit.metric_.mean, spread=spread_of(fit.metric_.sample))


def updated(saved, features, labels, new_site):
    metric = NeighbourMetric(features, mean=None if new_site else saved.mean)
    return UpdatedClassifier(Prior.of(saved, features, metric, new_site), repeats=1).fit(features, labels)


def accuracy(logits, codes):
    return (logits.argmax(dim=1).numpy() == codes).mean()


@pytest.fixture(scope="module")
def world():
    """A classifier of four classes, and 1,500 other images."""
    features, codes = blobs(1800, (1, 1, 1, 1), 0.5)
    return saved_from(features[:300], first(codes[:300], 200)), features[300:], codes[300:]


def skewed(codes, shares):
    return np.flatnonzero(np.random.RandomState(0).rand(len(codes)) < np.array(shares)[codes])


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (1, 0.3, 0.1, 0)])
def test_offsets_are_the_push_and_not_the_class_shares(shares):
    codes = torch.multinomial(torch.tensor(shares, dtype=torch.float32), 500, replacement=True)
    logits = 5 * torch.eye(4)[codes] + torch.randn(500, 4)
    push = torch.tensor([-3.0, 4.0, 0.0, -1.0])
    assert not logit_offsets(logits, multilabel=False).any()
    assert logit_offsets(logits + push, multilabel=False).numpy() == pytest.approx(push.numpy(), abs=0.3)


def test_offsets_of_findings_leave_an_absent_one_alone():
    present = torch.rand(500, 3) < torch.tensor([0.2, 0.3, 0.0])
    logits = 8 * (present.float() - 0.5) + torch.randn(500, 3)
    offsets = logit_offsets(logits + torch.tensor([5.0, 0.0, 0.0]), multilabel=True)
    assert offsets.numpy() == pytest.approx([5, 0, 0], abs=0.3)


def test_without_labels_a_shift_is_undone_although_the_shares_differ(world):
    saved, features, codes = world
    rows = skewed(codes, (1, 0.3, 0.15, 0))
    shifted = features[rows] + 0.8 * (features[codes == 3].mean(dim=0) - features[codes == 0].mean(dim=0))
    fit = updated(saved, shifted, None, new_site=True)
    centred = saved.logits(shifted - shifted.mean(dim=0) + saved.mean)
    assert accuracy(saved.logits(shifted), codes[rows]) < 0.6
    assert accuracy(fit.logits(shifted), codes[rows]) > accuracy(centred, codes[rows]) + 0.05
    assert accuracy(fit.logits(shifted), codes[rows]) > accuracy(saved.logits(features), codes) - 0.08
    assert fit.expected_ is None


def test_at_a_new_site_old_knowledge_and_new_labels_beat_either_alone(world):
    saved, features, codes = world
    angles = 0.08 * torch.randn(40, 40)
    turned = features @ torch.linalg.matrix_exp(angles - angles.T) + 1
    scores = []
    for start in range(0, 1500, 300):
        site, truth = turned[start : start + 300], codes[start : start + 300]
        fit = updated(saved, site, first(truth, 12), new_site=True)
        alone = FewLabelClassifier(repeats=1).fit(site, first(truth, 12))
        right = accuracy(fit.logits(site[12:]), truth[12:])
        scores.append([right, accuracy(saved.logits(site), truth), (alone.predict(site) == truth.astype(str)).mean()])
        assert fit.expected_.low - 0.05 < right < fit.expected_.high + 0.05
    both, old, new = np.mean(scores, axis=0)
    assert both > max(old, new)


def test_labels_overrule_a_classifier_that_is_wrong_at_the_new_site(world):
    saved, features, codes = world
    swapped = (codes[:400] + 1) % 4
    fit = updated(saved, features[:400], first(swapped, 40), new_site=True)
    assert accuracy(fit.logits(features[40:400]), swapped[40:]) > 0.85


def test_a_few_missed_images_are_learnt_and_the_rest_is_kept(world):
    saved, features, codes = world
    unseen = torch.linalg.svd(saved.weight).U[:, -1]  # a direction that the old weights ignore
    other_kind = features[codes == 0][:60] + 10 * unseen
    fit = updated(saved, other_kind[:8], Labels.from_names(["2"] * 8), new_site=False)
    assert accuracy(saved.logits(other_kind[8:]), 2) < 0.2
    assert accuracy(fit.logits(other_kind[8:]), 2) > 0.4
    assert accuracy(fit.logits(features), codes) > accuracy(saved.logits(features), codes) - 0.05


def test_labels_that_it_already_gets_right_change_little(world):
    saved, features, codes = world
    fit = updated(saved, features[:100], first(codes[:100], 30), new_site=False)
    assert (fit.logits(features).argmax(dim=1) == saved.logits(features).argmax(dim=1)).float().mean() > 0.97
    assert fit.expected_.low < accuracy(fit.logits(features), codes) < fit.expected_.high


def test_a_class_is_added(world):
    saved, features, codes = world
    novel = torch.randn(60, 40) + 0.8 * torch.randn(40)
    fit = updated(saved, novel[:10], Labels.from_names(["new"] * 10), new_site=False)
    assert fit.classes_.tolist() == ["0", "1", "2", "3", "new"]
    assert accuracy(fit.logits(novel[10:]), 4) > 0.5
    assert accuracy(fit.logits(features), codes) > accuracy(saved.logits(features), codes) - 0.05


@pytest.mark.parametrize("labelled", [0, 3, 30])
def test_several_findings(labelled):
    present = torch.rand(600, 3) < 0.3
    features = torch.randn(600, 30)
    features[:, :3] += 5 * present
    findings = ("a", "b", "c")
    saved = saved_from(features[:300], Findings(findings, present[:300].numpy(), np.ones(300, bool)))
    site = features[300:] + 4 * torch.eye(30)[0]
    fit = updated(saved, site, Findings(findings, present[300:].numpy(), np.arange(300) < labelled), new_site=True)
    assert ((saved.logits(site) > 0) == present[300:]).all(dim=1).float().mean() < 0.6
    assert ((fit.logits(site) > 0) == present[300:]).all(dim=1).float().mean() > 0.8


@pytest.mark.parametrize("rows", [5, 30])
def test_the_solver_is_scikit_learns_weighted_ridge(rows):
    from sklearn.linear_model import Ridge

    points, aims, weights = torch.randn(rows, 10), torch.randn(rows, 2), torch.rand(rows) + 0.1
    wanted = Ridge(0.3, fit_intercept=False).fit(points.numpy(), aims.numpy(), weights.numpy()).coef_.T
    assert (_ridge_solver(points, 0.3 / weights) @ aims).numpy() == pytest.approx(wanted, abs=1e-3)
