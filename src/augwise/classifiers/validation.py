"""Every figure about a classifier, from its evidence and its thresholds. No image is needed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers import metrics
from augwise.classifiers.evidence import UNRECORDED, Evidence
from augwise.classifiers.metrics import Bounded, Estimate, MultilabelScores, Z
from augwise.classifiers.number_scores import change_errors, expected_numbers, validate_numbers
from augwise.classifiers.reliability import Outcomes
from augwise.classifiers.results import (
    CalibrationBin,
    ChangeError,
    ChangeScores,
    CrossValidation,
    Expected,
    OperatingPoint,
    Sites,
    Validation,
)
from augwise.classifiers.targets import means_good, thresholds_for
from augwise.data.imageset import NO_LABEL
from augwise.errors import listing

_FEW_LABELS = 10  # below this, a class's recall is hardly known, and random labels hardly anchor the estimate
_ROUGH = 0.1  # an interval that reaches this far down is pointed out
_SETTLED = 0.03  # if half the labels change fewer answers than this, more are unlikely to help
_GAIN = 0.2  # in accuracy from twice the labels, for each answer that half of them would change
_POOR_RECALL = 0.8
_COSTLY = 0.05  # a change that takes so much accuracy, or so much of a class's recall, is not withstood
_BIN_EDGES = (0.0, 0.5, 0.7, 0.9, 0.97, 1.0)  # of confidence: most answers lie near 1
_MOST_TABLED = 30  # classes that get operating points
_LEAST_SITE_GAIN = 0.1  # over chance, from which a site is said to give the class away
_CLEARLY = 2.5  # standard errors of that gain


def validate(evidence: Evidence, thresholds: dict[str, float] | None = None) -> Validation:
    if evidence.info.link:
        return validate_numbers(evidence)
    outcomes = Outcomes(evidence, thresholds_for(evidence.classes, thresholds or {}))
    expected = _expected(outcomes)
    found = Validation(
        task=evidence.info.task,
        expected=expected,
        operating_points=_operating_points(outcomes, expected, thresholds or {}),
        automatic_shares=outcomes.automatic_shares(),
        changes=_changes(outcomes, expected),
        sites=_sites(outcomes),
    )
    found.robustness = {name: scores.accuracy for name, scores in found.changes.items()} if found.changes else None
    if evidence.info.carried_over:  # stand-ins give an estimate, but are no images to count in a table
        return found
    found.calibration = _calibration(outcomes)
    if evidence.target.exclusive:
        found.cross_validation = class_scores(outcomes)
    else:
        found.multilabel = finding_scores(evidence)
    return found


def expected_of(evidence: Evidence, thresholds: dict[str, float] | None = None) -> Expected:
    return _expected(Outcomes(evidence, thresholds_for(evidence.classes, thresholds or {})))


def changes_of(evidence: Evidence) -> dict[str, ChangeScores] | dict[str, ChangeError]:
    """Of the likeliest answers."""
    if evidence.info.link:
        return change_errors(evidence, expected_numbers(evidence))
    outcomes = Outcomes(evidence)
    return _changes(outcomes, _expected(outcomes)) or {}


def _expected(outcomes: Outcomes) -> Expected:
    evidence = outcomes.evidence
    info = evidence.info
    recall = dict(zip(info.classes, outcomes.recall(), strict=True))
    expected = Expected(
        **outcomes.accuracy._asdict(),
        recall={name: rate for name, (rate, _) in recall.items()},
        recall_intervals={name: interval for name, (_, interval) in recall.items()},
        catch={name: outcomes.recall_threshold(place) for place, name in enumerate(info.classes)},
        majority=_majority(outcomes),
        labels=dict(zip(info.classes, info.labels, strict=True)),
        random_labels=int(evidence.random.sum()),
        unsettled=info.unsettled,
    )
    if expected.low > expected.majority:
        # A rare class hardly moves the share of all answers, however often it is missed.
        poor = [name for name, rate in expected.recall.items() if rate < _POOR_RECALL and name not in info.unchecked]
        expected.often_missed = sorted(poor, key=expected.recall.__getitem__)
        expected.more_labels_help = "likely" if poor or info.unsettled > _SETTLED else "unlikely"
        if not info.carried_over:
            expected.with_twice_the_labels = expected.accuracy + _GAIN * min(info.unsettled, 1 - expected.accuracy)
    expected.warnings = list(_warnings(expected, evidence))
    return expected


def _majority(outcomes: Outcomes) -> float:
    """The accuracy of always giving the commonest answer."""
    evidence = outcomes.evidence
    if evidence.target.exclusive:
        return float(outcomes.shares.max())
    drawn = evidence.truth[evidence.random] if evidence.random.any() else evidence.truth
    return int(drawn.unique(dim=0, return_counts=True)[1].max()) / len(drawn)


def _warnings(expected: Expected, evidence: Evidence) -> Iterator[str]:
    info = evidence.info
    if info.unchecked:
        yield (
            f"These classes have no label here, so they are kept unchecked: {listing(info.unchecked)}. "
            "The lower end allows for that. If they occur, label a few of each."
        )
    if info.added:
        yield f"The figure takes each new class to be one image in {len(info.classes)}: {listing(info.added)}."
    if expected.low <= expected.majority:
        verdict = "is no better" if expected.accuracy <= expected.majority else "may be no better"
        yield f"The classifier {verdict} than always {evidence.target.guessing} (about {expected.majority:.0%} right)."
    if expected.accuracy - expected.low > _ROUGH:
        yield (
            f"That is a rough figure: from {len(evidence):,} labels it can be "
            f"{100 * (expected.accuracy - expected.low):.0f} points too high. Plan with the lower end, or add labels."
        )

    few = [
        f"{name} ({count})" if count == total else f"{name} ({count} checked, of {total})"
        for name, total, count in zip(info.classes, info.labels, evidence.marks.sum(dim=0).tolist(), strict=True)
        if count < _FEW_LABELS and name not in info.unchecked
    ]
    if few:
        yield f"These classes have too few labels for their recall to be known: {listing(few)}."

    unrecorded = int((evidence.chosen_by == UNRECORDED).sum())
    if unrecorded:
        which = "The labels" if unrecorded == len(evidence) else f"{unrecorded:,} of the labels"
        yield (
            f"{which} have no chosen_by, so they are taken as a random sample. If they were picked by eye, expect less."
        )
    if expected.random_labels < min(_FEW_LABELS, len(evidence)):
        yield (
            f"Only {expected.random_labels} of the labels were drawn at random, so little checks the expected accuracy."
        )


def _operating_points(
    outcomes: Outcomes, expected: Expected, thresholds: dict[str, float]
) -> dict[str, list[OperatingPoint]]:
    """The class that matters most comes first: one that has a threshold, else a faulty one, else the rarest."""
    classes = outcomes.evidence.classes
    shares = dict(zip(classes, outcomes.shares.tolist(), strict=True))
    ranked = sorted(classes, key=lambda name: (name not in thresholds, means_good(name), shares[name]))
    points = {}
    for name in ranked[: max(_MOST_TABLED, len(thresholds))]:
        own = [each for each in (expected.catch[name].threshold, thresholds.get(name)) if each]
        points[name] = outcomes.operating_points(classes.index(name), *own)
    return points


def finding_scores(evidence: Evidence) -> MultilabelScores:
    return metrics.multilabel_scores(evidence.logits, evidence.truth, evidence.classes, evidence.groups)


def class_scores(outcomes: Outcomes) -> CrossValidation:
    evidence = outcomes.evidence
    truth, groups = evidence.truth.numpy(), evidence.groups
    weights = metrics.bootstrap_weights(np.arange(len(truth)) if groups is None else groups)
    balanced = [metrics.balanced_accuracy(each, truth, weights) for each in outcomes.answers(evidence.logits).T.numpy()]
    present = np.unique(truth)
    scores = evidence.logits.log_softmax(dim=2)[:, :, present].transpose(0, 1).numpy()
    areas = [metrics.auroc(each, truth[:, None] == present, weights) for each in scores]
    # One answer for each image, so that the counts are whole and add up.
    overall = evidence.target.decide(evidence.logits.softmax(dim=2).mean(dim=1), outcomes.thresholds).numpy()
    return CrossValidation(
        images=len(evidence),
        groups=None if groups is None else len(np.unique(groups)),
        folds=evidence.info.folds,
        repeats=evidence.logits.shape[1],
        accuracy={"linear": outcomes.of_labels},
        balanced_accuracy=Bounded.of(np.mean(balanced, axis=0)),
        auroc=Bounded.of(np.mean(areas, axis=0)),
        classes=evidence.classes,
        confusion=metrics.confusion_matrix(truth, overall, len(evidence.classes)).tolist(),
    )


def _calibration(outcomes: Outcomes) -> list[CalibrationBin]:
    confidence = outcomes.confidence(outcomes.evidence.logits)
    places = torch.bucketize(confidence, torch.tensor(_BIN_EDGES[1:-1]))
    return [
        CalibrationBin(
            low=_BIN_EDGES[place],
            high=_BIN_EDGES[place + 1],
            images=int((places == place).sum()) / confidence.shape[1],
            confidence=float(confidence[places == place].mean()),
            accuracy=float(outcomes.right[places == place].double().mean()),
        )
        for place in places.unique().tolist()
    ]


def _changes(outcomes: Outcomes, expected: Expected) -> dict[str, ChangeScores] | None:
    views = outcomes.evidence.views
    return None if views is None else {name: _change(outcomes, expected, name) for name in views.names}


def _change(outcomes: Outcomes, expected: Expected, name: str) -> ChangeScores:
    """Each view is compared with its own image, which takes out the luck of which images have one."""
    evidence = outcomes.evidence
    assert evidence.views is not None
    target, views = evidence.target, evidence.views.under([name])
    rows = views.rows

    # Rare classes have more than their share of the views, so each view is weighted by how many images it stands for.
    strata = target.strata(evidence.truth)
    weights = torch.from_numpy(np.bincount(strata)[strata[rows]] / np.bincount(strata[rows])[strata[rows]])
    lost = outcomes.right[rows].double() - outcomes.are_right(views.features, evidence.truth[rows]).double()
    (cost,), (error,) = _mean_and_error(lost.mean(dim=1, keepdim=True), weights[:, None], outcomes.independence)

    members = evidence.marks[rows]
    tried = members.any(dim=0)
    found = [target.marks(outcomes.answers(each), len(tried)) for each in (evidence.logits[rows], views.features)]
    missed = (found[0].double() - found[1].double()).mean(dim=1)
    losses, errors = _mean_and_error(missed[:, tried], members[:, tried].double(), outcomes.independence)

    scores = ChangeScores(
        images=len(rows),
        accuracy=float(np.clip(expected.accuracy - cost, 0, 1)),
        cost=cost,
        low=max(-1, cost - Z * error),
        high=min(1, cost + Z * error),
        balanced_cost=losses.mean() if len(losses) else cost,
        clear=bool(cost > Z * error or (losses > Z * errors).any()),
        learnt=name in evidence.info.learnt,
    )
    if len(losses):
        worst = int((losses / errors).argmax())
        low, high = np.clip(losses[worst] + Z * errors[worst] * np.array([-1, 1]), -1, 1)
        scores.worst_class = evidence.classes[int(tried.nonzero()[worst])]
        scores.worst_cost = Bounded(value=losses[worst], low=low, high=high)

    # One of many classes loses an image by chance, so it takes more than a standard error to raise a doubt.
    losses, errors = np.append(losses, cost), np.append(errors, error)
    large = losses >= _COSTLY
    if (large & (losses > Z * errors)).any():
        scores.verdict = "costly"
    elif cost < _COSTLY and not (large & (losses > errors)).any() and expected.low > expected.majority:
        scores.verdict = "withstood"
    return scores


def _mean_and_error(differences: Tensor, weights: Tensor, independence: float) -> tuple[np.ndarray, np.ndarray]:
    """[column] each, of paired differences from -1 to 1.

    The error counts half a gain and half a loss more, or a few equal pairs would give certainty (Agresti and Min 2005).
    """
    shares = weights / weights.sum(dim=0)
    count = independence / shares.square().sum(dim=0)
    mean = (shares * differences).sum(dim=0)
    squares = (count * (shares * differences.square()).sum(dim=0) + 1) / (count + 2)
    variance = (squares - (count * mean / (count + 2)) ** 2) / (count + 2)
    return mean.numpy(), variance.sqrt().numpy()


def _sites(outcomes: Outcomes) -> Sites | None:
    evidence = outcomes.evidence
    if evidence.sites is None or evidence.site_logits is None:
        return None
    known = evidence.sites != NO_LABEL
    right = outcomes.are_right(evidence.site_logits[:, None], evidence.truth)
    sites = evidence.sites[known]
    accuracy = {f"group {site + 1}": Estimate.of(right[evidence.sites == site]) for site in np.unique(sites)}

    classes = np.unique(evidence.target.strata(evidence.truth)[known], return_inverse=True)[1]
    counts = np.bincount(classes)
    from_site_alone = _balanced_accuracy_from_sites(sites, classes)
    chance = 1 / len(counts)
    standard_error = np.sqrt((chance * (1 - chance) / counts).sum()) / len(counts)
    confounded = from_site_alone - chance > max(_LEAST_SITE_GAIN, _CLEARLY * standard_error)
    return Sites(accuracy=accuracy, from_site_alone=from_site_alone, chance=chance, confounded=bool(confounded))


def _balanced_accuracy_from_sites(sites: np.ndarray, classes: np.ndarray) -> float:
    """Each image is given the class that has the largest share of its other images at that site."""
    table = np.zeros((sites.max() + 1, classes.max() + 1))
    np.add.at(table, (sites, classes), 1)
    own = classes[:, None] == np.arange(table.shape[1])
    shares = (table[sites] - own) / (table.sum(axis=0) - own).clip(min=1)
    right = shares.argmax(axis=1) == classes
    return float(np.mean(np.bincount(classes, right) / np.bincount(classes)))
