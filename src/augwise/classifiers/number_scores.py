"""Every figure about a number or a grade: from the evidence, or from answers for labels that were not learnt."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.evidence import UNRECORDED, Evidence
from augwise.classifiers.link import Link
from augwise.classifiers.metrics import Bounded, Z, student, variance_of_mean
from augwise.classifiers.results import ChangeError, ExpectedNumbers, NumberScores, Validation
from augwise.drift.reference import HARMLESS_COST
from augwise.errors import listing

_FEW_LABELS = 20  # from fewer, the one miss in ten that sets an interval's width has hardly been seen
_FEW_OF_GRADE = 5
_COSTLY = 0.15  # a change that raises the error by this share of it is not withstood
# Cross-validated errors share their training images, so their mean varies more than that of independent ones.
_SHARED_VARIANCE = 1.2


def validate_numbers(evidence: Evidence) -> Validation:
    expected = expected_numbers(evidence)
    changes = change_errors(evidence, expected)
    return Validation(
        task=evidence.info.task,
        expected=expected,
        change_errors=changes or None,
        robustness={name: each.error for name, each in changes.items()} or None,
    )


def expected_numbers(evidence: Evidence) -> ExpectedNumbers:
    """On the unlabelled images, from the labels that were left out."""
    link, truth = _link_of(evidence), evidence.truth
    luck = len(evidence) / len(evidence.pool) if len(evidence.pool) else 0  # in which images are unlabelled
    scores = score_numbers(link, evidence.logits[..., 0], truth, evidence.groups, _SHARED_VARIANCE + min(luck, 1))
    low, high = link.interval(evidence.sample[:, 0])
    expected = ExpectedNumbers(
        **scores.model_dump(include={"error", "low", "high", "kappa", "exact"}),
        scale=link.scale,
        guessing=float((truth - truth.median()).abs().mean()),
        width=float((high - low).mean()),
        label_count=sum(evidence.info.labels),
        random_labels=int(evidence.random.sum()),
    )
    expected.warnings = list(_warnings(expected, evidence))
    return expected


def score_numbers(
    link: Link, outputs: Tensor, truth: Tensor, groups: np.ndarray | None, inflation: float = 1
) -> NumberScores:
    """From `outputs` [image, repeat] and the true values [image]. The variance of the error is times `inflation`."""
    values, truth = link.values(outputs), truth[:, None]
    low, high = link.interval(outputs)
    error = mean_error((values - truth).abs().mean(dim=1), groups, inflation)
    scores = NumberScores(
        error=error.value,
        low=error.low,
        high=error.high,
        bias=float((values - truth).mean()),
        held=float(((low <= truth) & (truth <= high)).double().mean()),
        test_images=len(truth),
    )
    if link.grades:
        scores.exact = float((values == truth).double().mean())
        scores.kappa = weighted_kappa(values, truth)
    return scores


def weighted_kappa(values: Tensor, truth: Tensor) -> float | None:
    """Cohen's, with quadratic weights. There is none if all of them are one grade."""
    by_chance = values.var(correction=0) + truth.var(correction=0) + (values.mean() - truth.mean()).square()
    return float(1 - (values - truth).square().mean() / by_chance) if by_chance > 0 else None


def mean_error(errors: Tensor, groups: np.ndarray | None, inflation: float = 1) -> Bounded:
    """Errors are skewed, so the interval is taken on the scale of their root. It counts the groups, not the images."""
    mean, deviation, quantile = _mean_and_deviation(errors, groups)
    if mean == 0:  # no mistake among so many: the rule of three
        return Bounded(value=0, low=0, high=3 / len(errors))
    half = quantile * inflation**0.5 * deviation / (2 * mean)
    return Bounded(value=mean, low=mean * max(0, 1 - half) ** 2, high=mean * (1 + half) ** 2)


def _mean_and_deviation(samples: Tensor, groups: np.ndarray | None) -> tuple[float, float, float]:
    """Their mean, its standard error, and how many of those a 95% interval reaches."""
    mean = float(samples.mean())
    numbers = np.arange(len(samples)) if groups is None else np.unique(groups, return_inverse=True)[1]
    if numbers.max() == 0:
        return mean, abs(mean), Z
    return mean, variance_of_mean(samples.double().numpy() - mean, numbers) ** 0.5, student(int(numbers.max()))


def change_errors(evidence: Evidence, expected: ExpectedNumbers) -> dict[str, ChangeError]:
    """Each view is compared with its own image, which takes out the luck of which images have one."""
    link, found = _link_of(evidence), {}
    for name in evidence.views.names if evidence.views else ():
        assert evidence.views is not None
        views = evidence.views.under([name])
        truth = evidence.truth[views.rows, None]
        before, after = (link.values(each[..., 0]) for each in (evidence.logits[views.rows], views.features))
        rises = ((after - truth).abs() - (before - truth).abs()).mean(dim=1)
        groups = None if evidence.groups is None else evidence.groups[views.rows]
        rise, deviation, quantile = _mean_and_deviation(rises, groups)
        scores = found[name] = ChangeError(
            images=len(views),
            error=max(0, expected.error + rise),
            rise=Bounded(value=rise, low=rise - quantile * deviation, high=rise + quantile * deviation),
            shift=float((after - before).mean()),
            balanced_cost=HARMLESS_COST * min(1, rise / max(_COSTLY * expected.error, 1e-12)),
            learnt=name in evidence.info.learnt,
        )
        if rise > _COSTLY * expected.error:
            scores.verdict = "costly" if scores.rise.low > 0 else "unclear"
        elif expected.high < expected.guessing:
            scores.verdict = "withstood"
    return found


def _link_of(evidence: Evidence) -> Link:
    assert evidence.info.link is not None
    return evidence.info.link


def _warnings(expected: ExpectedNumbers, evidence: Evidence) -> Iterator[str]:
    scale = expected.scale
    if expected.high >= expected.guessing:
        verdict = "is no smaller" if expected.error >= expected.guessing else "may be no smaller"
        median = scale.shown(float(evidence.truth.median()))
        yield f"That error {verdict} than that of always answering {median} ({scale.amount(expected.guessing)})."
    if len(evidence) < _FEW_LABELS:
        yield f"From {len(evidence):,} labels, the error and the intervals are rough. Add labels."
    counts = {name: int((evidence.truth == torch.tensor(value)).sum()) for name, value in (scale.grades or {}).items()}
    if few := [f"{name} ({count})" for name, count in counts.items() if count < _FEW_OF_GRADE]:
        which = "labels" if len(evidence) == sum(evidence.info.labels) else "checked labels"
        yield f"These grades have too few {which} to be given reliably: {listing(few)}."
    if unrecorded := int((evidence.chosen_by == UNRECORDED).sum()):
        which = "The labels" if unrecorded == len(evidence) else f"{unrecorded:,} of the labels"
        yield (
            f"{which} have no chosen_by, so they are taken as a random sample. "
            "If they were picked by eye, expect a larger error."
        )
