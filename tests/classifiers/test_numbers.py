import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import cohen_kappa_score

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.learning_curve import learning_curve
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.number_scores import expected_numbers, score_numbers, weighted_kappa
from augwise.classifiers.validation import validate
from augwise.data.imageset import Labels
from augwise.data.scale import Numbers, Scale

GRADES = Scale(grades={str(grade): grade for grade in range(5)})


def measured(kind, count=600, seed=0):
    """Embeddings that show a hidden amount in one direction, and skewed counts or grades of that amount."""
    random = np.random.default_rng(seed)
    hidden = random.normal(size=count)
    features = random.normal(size=(count, 24))
    features[:, 0] = hidden + 0.15 * random.normal(size=count)
    values = random.poisson(np.exp(3 + 0.8 * hidden)) if kind == "number" else np.digitize(hidden, [-1, 0.5, 1.2, 1.7])
    return torch.from_numpy(features).float(), torch.from_numpy(values).float()


def labelled(values, rows, scale):
    chosen = set(np.asarray(rows).tolist())
    names = [f"{value:g}" if row in chosen else None for row, value in enumerate(values.tolist())]
    return Numbers.on(scale, Labels.from_names(names))


def scores_of(fit, features, values):
    return score_numbers(fit.target.link, fit.logits(features), values, None)


def test_kappa_is_scikit_learns():
    first, second = torch.randint(5, (2, 200)).float()
    second = torch.where(torch.rand(200) < 0.6, first, second)
    assert weighted_kappa(first, second) == pytest.approx(cohen_kappa_score(first, second, weights="quadratic"), 1e-5)


@pytest.mark.parametrize(("kind", "scale"), [("number", Scale()), ("grade", GRADES)])
def test_intervals_and_the_expected_error_hold_over_draws_and_ridge_regression_is_beaten(kind, scale):
    features, values = measured(kind)
    metric, found = NeighbourMetric(features), []
    for seed in range(12):
        known, others = np.split(np.random.default_rng(seed).permutation(len(values)), [100])
        fit = fit_labels(features, labelled(values, known, scale), metric=metric)
        scores, expected = scores_of(fit, features[others], values[others]), expected_numbers(fit.evidence)
        plain = RidgeCV().fit(features[known], values[known]).predict(features[others]).round().clip(0)
        found.append((scores.held, scores.error, expected.error, np.abs(plain - values[others].numpy()).mean()))
    held, error, expected_error, error_of_ridge = np.mean(found, axis=0)
    assert 0.87 < held < 0.95 and expected_error == pytest.approx(error, rel=0.2) and error < 0.9 * error_of_ridge


def test_a_larger_count_gets_a_wider_interval_and_none_reaches_below_zero():
    features, values = measured("number")
    fit = fit_labels(features, labelled(values, range(200), Scale()))
    low, high = fit.target.interval(fit.logits(features))
    large = fit.answers(features) > 40
    assert low.min() >= 0 and (high - low)[large].mean() > 2 * (high - low)[~large].mean()
    assert ((low <= values) & (values <= high))[large].float().mean() > 0.8


def test_a_number_that_shows_in_the_distance_from_the_centre_is_learnt():
    values = torch.rand(200) * 100
    features = values[:, None] * torch.randn(24) + torch.randn(200, 24)
    fit = fit_labels(features, labelled(values, range(50), Scale()))
    assert scores_of(fit, features[50:], values[50:]).error < 1
    assert fit.as_prior().logits(features) == pytest.approx(fit.logits(features), abs=1e-5)


def test_groups_stay_in_one_fold_so_that_their_own_offsets_do_not_flatter_the_error():
    groups = np.arange(200) // 10
    features = torch.randn(20, 24)[groups] + 0.05 * torch.randn(200, 24)
    labels = labelled(torch.randn(20)[groups], range(200), Scale())
    flattered, honest = (expected_numbers(fit_labels(features, labels, each).evidence) for each in (None, groups))
    assert flattered.error < 0.2 * flattered.guessing and honest.error > 0.8 * honest.guessing
    assert any("no smaller" in warning for warning in honest.warnings)


def test_a_label_that_is_far_off_is_doubted_first():
    features, values = measured("grade")
    wrong = int(features[:100, 0].argmin())
    values[wrong] = 4
    assert fit_labels(features, labelled(values, range(100), GRADES)).doubted[0] == wrong


@pytest.mark.parametrize(("kind", "scale"), [("number", Scale()), ("grade", GRADES)])
def test_updates_help_at_the_old_site_and_at_a_new_one(kind, scale):
    features, values = measured(kind)
    first = fit_labels(features, labelled(values, range(40), scale))
    later, truth = measured(kind, seed=1)
    labels, drawn = labelled(truth, range(60), scale), ["random"] * len(truth)
    more = fit_labels(later, labels, chosen_by=drawn, prior=first.as_prior())
    assert more.validated and more.label_count == 100
    assert scores_of(more, later[60:], truth[60:]).error < scores_of(first, later[60:], truth[60:]).error

    later[:, :4] += 1.5
    moved = fit_labels(later, labels, chosen_by=drawn, prior=more.as_prior(), new_site=True)
    before, after = (scores_of(fit, later[60:], truth[60:]) for fit in (more, moved))
    assert after.error < 0.5 * before.error and after.held > 0.8
    assert fit_labels(later, None, prior=more.as_prior(), new_site=True).evidence is None


@pytest.mark.parametrize("scale", [Scale(), None])
def test_the_learning_curve_falls_and_its_forecast_holds(scale):
    features, counts = measured("number")
    values = counts if scale else (counts > 20).float()

    def fitted(count):
        labels = labelled(values, range(count), scale)
        return fit_labels(features, labels if scale else Labels(labels.classes, labels.codes))

    first, twice = fitted(80), fitted(160)
    curve = learning_curve(first, validate(first.evidence).expected)
    answers, truth = twice.answers(features[160:]), values[160:]
    came = (answers - truth).abs().mean() if scale else (answers == truth).float().mean()
    assert curve.labels == [10, 20, 40, 80] and curve.twice.low < came < curve.twice.high
    assert (curve.scores[0] > curve.scores[-1] > curve.twice.value) == bool(scale)
