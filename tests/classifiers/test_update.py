"""A fit with a prior, on features whose classes are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import blobs, first

from augwise.classifiers.evidence import Evidence
from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.new_site import logit_offsets
from augwise.classifiers.prior import rows_to_compare
from augwise.classifiers.targets import CLASSES, FINDINGS
from augwise.classifiers.validation import expected_of, validate
from augwise.data.imageset import NO_LABEL, Findings, Labels

FEATURES, CODES = blobs(1800, (1, 1, 1, 1), 0.5)
NEW, TRUTH = FEATURES[300:], CODES[300:]


def prior_from(features, labels):
    prior = fit_labels(features, labels, repeats=1).as_prior()
    return replace(prior, evidence=Evidence.restored(*prior.evidence.stored()))


@pytest.fixture(scope="module")
def prior():
    return prior_from(FEATURES[:300], first(CODES[:300], 200))


def updated(prior, features, labels, new_site=False, **options):
    return fit_labels(features, labels, prior=prior, new_site=new_site, repeats=1, **options)


def accuracy(classifier, features, codes):
    return (classifier.logits(features).argmax(dim=1).numpy() == codes).mean()


def holds(fit, features, codes):
    expected = expected_of(fit.evidence)
    return expected.low <= accuracy(fit, features, codes) <= expected.high


def only(codes, rows):
    return Labels(tuple("01234"), np.where(np.isin(np.arange(len(codes)), rows), codes, NO_LABEL))


def elsewhere(features):
    random = torch.Generator().manual_seed(0)
    angles = 0.04 * torch.randn(40, 40, generator=random)
    return features @ torch.linalg.matrix_exp(angles - angles.T) + torch.randn(40, generator=random)


@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (1, 0.3, 0.1, 0)])
def test_offsets_are_the_push_and_not_the_class_shares(shares):
    codes = torch.multinomial(torch.tensor(shares, dtype=torch.float32), 500, replacement=True)
    logits = 5 * torch.eye(4)[codes] + torch.randn(500, 4)
    push = torch.tensor([-3.0, 4.0, 0.0, -1.0])
    assert not logit_offsets(CLASSES, logits).any()
    assert logit_offsets(CLASSES, logits + push).numpy() == pytest.approx(push.numpy(), abs=0.3)


def test_offsets_of_findings_leave_an_absent_one_alone():
    present = torch.rand(500, 3) < torch.tensor([0.2, 0.3, 0.0])
    logits = 8 * (present.float() - 0.5) + torch.randn(500, 3)
    offsets = logit_offsets(FINDINGS, logits + torch.tensor([5.0, 0.0, 0.0]))
    assert offsets.numpy() == pytest.approx([5, 0, 0], abs=0.3)


def test_without_labels_a_shift_is_undone_although_the_shares_differ(prior):
    rows = np.flatnonzero(np.random.RandomState(0).rand(1500) < np.array([1, 0.3, 0.15, 0])[TRUTH])
    shifted = NEW[rows] + 0.8 * (NEW[TRUTH == 3].mean(dim=0) - NEW[TRUTH == 0].mean(dim=0))
    fit = updated(prior, shifted, None, new_site=True)
    centred = shifted - shifted.mean(dim=0) + prior.mean
    assert accuracy(prior, shifted, TRUTH[rows]) < 0.6
    assert accuracy(fit, shifted, TRUTH[rows]) > accuracy(prior, centred, TRUTH[rows]) + 0.05
    assert accuracy(fit, shifted, TRUTH[rows]) > accuracy(prior, NEW, TRUTH) - 0.08
    assert fit.evidence is None


def test_at_a_new_site_old_knowledge_and_new_labels_beat_either_alone(prior):
    scores = []
    for site, truth in zip(elsewhere(NEW).split(300), TRUTH.reshape(5, 300), strict=True):
        fit = updated(prior, site, first(truth, 12), new_site=True)
        alone = fit_labels(site, first(truth, 12), classes=prior.classes, repeats=1)
        scores.append([*(accuracy(each, site, truth) for each in (fit, prior, alone)), holds(fit, site, truth)])
    both, old, new, held = np.mean(scores, axis=0)
    assert both > max(old, new) and held >= 0.8


def test_labels_overrule_a_classifier_that_is_wrong_at_the_new_site(prior):
    swapped = (TRUTH[:400] + 1) % 4
    fit = updated(prior, NEW[:400], first(swapped, 60), new_site=True)
    assert accuracy(fit, NEW[60:400], swapped[60:]) > 0.75


@pytest.mark.parametrize("in_folder", [True, False])
@pytest.mark.parametrize("has_evidence", [True, False])
def test_at_a_new_site_a_class_without_a_label_is_kept(prior, in_folder, has_evidence):
    site = elsewhere(NEW)
    rows = np.flatnonzero((TRUTH[:300] != 3) | in_folder)
    labelled = np.concatenate([np.flatnonzero(TRUTH[rows] == code)[:8] for code in range(3)])
    start = prior if has_evidence else replace(prior, evidence=None)
    fit = updated(start, site[rows], only(TRUTH[rows], labelled), new_site=True)
    assert fit.kept == ["3"] and accuracy(fit, site[TRUTH == 3], 3) > (0.6 if has_evidence else 0.4)
    assert holds(fit, site[rows], TRUTH[rows])
    expected = expected_of(fit.evidence)
    assert expected.recall_intervals["3"] == (0, 1) and (expected.low < 0.75 or not in_folder)

    later = updated(fit.as_prior(), site[TRUTH == 3][-12:], Labels.from_names(["3"] * 12))
    assert not later.evidence.info.unchecked and holds(later, site[:1000], TRUTH[:1000])


def test_a_few_missed_images_are_learnt_and_the_rest_is_kept(prior):
    unseen = torch.linalg.svd(prior.probe.weight).U[:, -1]  # a direction that the old weights ignore
    other_kind = NEW[TRUTH == 0][:60] + 10 * unseen
    fit = updated(prior, other_kind[:8], Labels.from_names(["2"] * 8))
    assert accuracy(prior, other_kind[8:], 2) < 0.2 and accuracy(fit, other_kind[8:], 2) > 0.4
    assert accuracy(fit, NEW, TRUTH) > accuracy(prior, NEW, TRUTH) - 0.05


@pytest.mark.parametrize("way", ["", "user"])
@pytest.mark.parametrize("right_ones", [0, 18])
def test_chosen_mistakes_are_no_site_and_never_replace_the_estimate(prior, way, right_ones):
    wrong = prior.logits(NEW).argmax(dim=1).numpy() != TRUTH
    rows = np.concatenate([np.flatnonzero(wrong)[:18], np.flatnonzero(~wrong)[:right_ones]])
    labels = first(TRUTH[rows], len(rows))
    assert not wrong[rows[rows_to_compare(prior, NEW[rows], labels)]].any()
    fit = updated(prior, NEW[rows], labels, chosen_by=[way] * len(rows))
    assert not fit.validated and holds(fit, NEW, TRUTH)
    assert expected_of(fit.evidence).accuracy == pytest.approx(accuracy(fit, NEW, TRUTH), abs=0.07)
    assert validate(fit.evidence).cross_validation is None


def test_at_a_new_site_picked_labels_promise_nothing(prior):
    site, truth = elsewhere(NEW[:300]), TRUTH[:300]
    mistakes = np.flatnonzero(prior.logits(site).argmax(dim=1).numpy() != truth)[:18]
    assert updated(prior, site, only(truth, mistakes), new_site=True).evidence is None
    assert updated(prior, site, first(truth, 25), new_site=True, chosen_by=["by eye"] * 300).evidence is None


def test_without_labels_nothing_changes(prior):
    fit = updated(prior, NEW[:100], None)
    assert torch.equal(fit.logits(NEW), prior.logits(NEW)) and validate(fit.evidence) == validate(prior.evidence)


@pytest.mark.parametrize("count", [30, 300])
def test_random_labels_improve_a_weak_classifier_and_its_estimate(count):
    weak = prior_from(FEATURES[:300], first(CODES[:300], 40))
    fit = updated(weak, NEW[:400], first(TRUTH[:400], count))
    before, after = expected_of(weak.evidence), expected_of(fit.evidence)
    assert accuracy(fit, NEW[400:], TRUTH[400:]) > accuracy(weak, NEW[400:], TRUTH[400:])
    assert fit.validated and holds(fit, NEW[400:], TRUTH[400:]) and after.high - after.low < before.high - before.low


@pytest.mark.parametrize("count", [10, 200])
def test_a_class_is_added_from_its_own_images_alone_and_swallows_no_other(count):
    old = CODES[:300] != 3
    prior = prior_from(FEATURES[:300][old], first(CODES[:300][old], 100))
    folder, labels = NEW[TRUTH == 3][:count], Labels.from_names(["3"] * count)
    assert not len(rows_to_compare(prior, folder, labels))
    fit = updated(prior, folder, labels)
    later, truth = NEW[1000:], TRUTH[1000:]
    assert fit.classes == list("0123") and holds(fit, later, truth)
    assert min(accuracy(fit, later[truth == code], code) for code in range(4)) > 0.55

    again = updated(fit.as_prior(), NEW[:60], first(TRUTH[:60], 60))
    assert again.classes == fit.classes and holds(again, later, truth)


def test_unlabelled_images_of_a_new_class_are_not_compared_with_the_old_site(prior):
    novel = torch.randn(100, 40) + 0.8 * torch.randn(40)
    codes = np.concatenate([np.full(100, 4), TRUTH[:100]])
    rows = rows_to_compare(prior, torch.cat([novel, NEW[:100]]), only(codes, np.arange(10)))
    assert (rows < 100).sum() < 15 and (rows >= 100).sum() > 90


@pytest.mark.parametrize("labelled", [0, 3, 30])
def test_several_findings(labelled):
    present = torch.rand(600, 4) < 0.3
    features = torch.randn(600, 30)
    features[:, :4] += 5 * present
    prior = prior_from(features[:300], Findings(tuple("abc"), present[:300, :3].numpy(), np.ones(300, bool)))
    site, truth = features[300:] + 4 * torch.eye(30)[0], present[300:]
    known = (np.arange(300) < labelled) & ~truth[:, 2].numpy()  # the third finding gets no label
    fit = updated(prior, site, Findings(tuple("abc"), truth[:, :3].numpy(), known), new_site=True)
    assert ((prior.logits(site) > 0) == truth[:, :3]).all(dim=1).float().mean() < 0.6
    assert (fit.answers(site) == truth[:, :3]).all(dim=1).float().mean() > 0.75
    assert fit.answers(site)[truth[:, 2], 2].float().mean() > 0.6

    wider = updated(prior, features[300:], Findings(tuple("abcd"), truth.numpy(), np.arange(300) < 30 + labelled))
    right = (wider.answers(features[400:]) == present[400:]).all(dim=1).float().mean()
    assert right > 0.75 and (wider.evidence is None or expected_of(wider.evidence).low < right)
