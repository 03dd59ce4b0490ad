"""What to expect of a classifier on the images that have no label.

Suggested labels are no random sample: they are typical at first and hard later, so their own accuracy misleads. But
they do show how often an answer of a given confidence is right, and every unlabelled image has a confidence. Labels
that were drawn at random anchor that relation, and the others may deviate from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.intervals import Z, effective_count, wilson
from augwise.errors import listing

# How an image came to be labelled: drawn or suggested by augwise, confirmed in a batch, or chosen freely.
RANDOM, COVERAGE, UNCERTAIN, RARE, GRID, USER = "random", "coverage", "uncertain", "rare", "grid", "user"
CAUGHT = 0.95
# Standard deviations before any label is seen, in log odds: of the relation's intercept and slope, and of how far each
# way of choosing deviates from it.
_INTERCEPT, _SLOPE, _SUGGESTED, _FREELY_CHOSEN = 0.6, 0.3, 0.4, 1.0
# Cross-validated answers share their training images, so their mean varies more than that of independent ones.
_SHARED_VARIANCE = 1.5
# An uncertain image was chosen to fill a gap, which opens again when it is held out. So its confidence says less than
# an unlabelled image's does: the slope's growth with the share of such labels, and the doubt that suggested labels add
# in log odds. Both are from simulations on blood cells and magnetic tiles.
_STEEPER, _ADDED_DOUBT = 0.5, 0.25
_NEWTON_STEPS = 25
# A share that the probabilities imply counts as this many random labels.
_WORTH_OF_MODEL = 20
_FEW_LABELS, _FEW_RANDOM, _SETTLED = 10, 10, 0.03

Interval = tuple[float, float, float]  # an accuracy, and the ends of its 95% interval


class Catch(BaseModel):
    """How to find 95% of a class: take every image whose probability of it is at least `threshold`."""

    threshold: float
    flagged: float  # the share of all images that this takes
    precision: float  # the share of those that have the class


class Expected(BaseModel):
    """In a multi-label task, an image counts as right if all its findings are."""

    accuracy: float
    low: float
    high: float
    recall: dict[str, float]
    recall_intervals: dict[str, tuple[float, float]] = {}
    catch: dict[str, Catch] = {}
    majority: float = 0  # the accuracy of always giving the commonest answer
    labels: dict[str, int] = {}  # of each class
    random_labels: int = 0
    unsettled: float = 0  # the share of the answers that would differ with half of the labels
    more_labels_help: Literal["likely", "unlikely", "unclear"] = "unclear"
    warnings: list[str] = []  # whole sentences


def probabilities_of(logits: Tensor, multilabel: bool) -> Tensor:
    return logits.sigmoid() if multilabel else logits.softmax(dim=-1)


def answers_of(logits: Tensor, multilabel: bool) -> Tensor:
    return logits > 0 if multilabel else logits.argmax(dim=-1)


def are_right(logits: Tensor, targets: Tensor) -> Tensor:
    """[..., image], from `logits` [..., image, class]."""
    return ((logits > 0) == targets).all(dim=-1) if targets.ndim == 2 else logits.argmax(dim=-1) == targets


def confidence_of(probabilities: Tensor, multilabel: bool) -> Tensor:
    """The probability that the whole answer is right."""
    return probabilities.maximum(1 - probabilities).prod(dim=-1) if multilabel else probabilities.amax(dim=-1)


@dataclass(frozen=True)
class Evidence:
    """The cross-validated labels. `chosen_by` is None, or "" for an image, where nothing was recorded."""

    logits: Tensor  # [image, repeat, class]
    targets: Tensor  # class numbers [image], or booleans [image, finding]
    classes: list[str]
    chosen_by: Sequence[str] | None = None
    group_ids: np.ndarray | None = None

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @cached_property
    def held_out(self) -> Tensor:
        return probabilities_of(self.logits, self.multilabel)

    @cached_property
    def kinds(self) -> np.ndarray:
        known = (RANDOM, COVERAGE, UNCERTAIN, RARE)
        kinds = (kind or RANDOM for kind in self.chosen_by or [""] * len(self.targets))
        return np.array([kind if kind in known else USER for kind in kinds])

    @cached_property
    def answers(self) -> tuple[Tensor, Tensor]:
        """[image, repeat] each: the confidence, and whether the answer is right."""
        return confidence_of(self.held_out, self.multilabel), are_right(self.logits.transpose(0, 1), self.targets).T

    def as_marks(self, answers: Tensor) -> Tensor:
        """Booleans [..., class]."""
        return answers if self.multilabel else answers[..., None] == torch.arange(len(self.classes))


def expect(evidence: Evidence, logits: Tensor, estimate: Interval, unsettled: float) -> tuple[Expected, float]:
    """For the unlabelled images that have these `logits`, with the temperature that makes their confidence agree."""
    random, multilabel = evidence.kinds == RANDOM, evidence.multilabel
    accuracy, low, high = estimate
    temperature = 1.0 if random.all() or not len(logits) else _temperature(logits, multilabel, accuracy)
    # The random labels stand for the same images, and serve alone where none is unlabelled.
    pool = torch.cat([logits / temperature, evidence.logits[random | (len(logits) == 0), 0]])
    probabilities, present = probabilities_of(pool, multilabel), evidence.as_marks(evidence.targets)
    recall, drawn = _recall(evidence, pool, probabilities), present[random].sum(dim=0)
    counted = drawn + present[~random].sum(dim=0) / 2
    counted = (counted * effective_count(evidence.answers[1], evidence.group_ids) / len(present)).clamp(min=0.5)
    if multilabel:
        majority = present[random | ~random.any()].unique(dim=0, return_counts=True)[1].max() / (
            random.sum() or len(random)
        )
    else:
        majority = ((drawn + _WORTH_OF_MODEL * probabilities.mean(dim=0)) / (random.sum() + _WORTH_OF_MODEL)).max()
    names = evidence.classes
    expected = Expected(
        accuracy=accuracy,
        low=low,
        high=high,
        recall=dict(zip(names, recall, strict=True)),
        recall_intervals=dict(zip(names, map(wilson, recall, counted.tolist()), strict=True)),
        catch=dict(zip(names, _catches(evidence, probabilities, present), strict=True)),
        majority=float(majority),
        labels=dict(zip(names, present.sum(dim=0).tolist(), strict=True)),
        random_labels=int(random.sum()),
        unsettled=unsettled,
        more_labels_help="unclear" if low <= majority else "likely" if unsettled > _SETTLED else "unlikely",
    )
    expected.warnings = _warnings(expected, evidence)
    return expected, temperature


def beside_known(estimate: Interval, right: Tensor, unlabelled: int) -> Interval:
    """From the estimate for the unlabelled images together with some that are known to be `right` or not."""
    accuracy, low, high = ((np.array(estimate) * (unlabelled + len(right)) - int(right.sum())) / unlabelled).clip(0, 1)
    return accuracy, low, high


def expected_accuracy(evidence: Evidence, logits: Tensor) -> Interval:
    """Of images that have these logits. Without any, it is that of the labels themselves."""
    confidence = confidence_of(probabilities_of(logits, evidence.multilabel), evidence.multilabel)
    right = evidence.answers[1]
    if not len(confidence):
        share = float(right.double().mean())
        return share, *wilson(share, effective_count(right, evidence.group_ids))
    relation, covariance = _relation(evidence)
    relation[1] *= 1 + _STEEPER * (evidence.kinds == UNCERTAIN).mean()
    chances = _sigmoid((terms := _terms(confidence)) @ relation)
    accuracy = chances.mean().clip(1e-6, 1 - 1e-6)
    # In log odds: the doubt about the relation, about suggested labels, and the luck of so many images.
    spread = accuracy * (1 - accuracy)
    slopes = chances * (1 - chances) @ terms / len(terms) / spread
    added = _ADDED_DOUBT * (evidence.kinds != RANDOM).mean()
    deviation = np.sqrt(slopes @ covariance @ slopes + added**2 + min(1.0, 1 / (len(terms) * spread)))
    low, high = _sigmoid(np.log(accuracy / (1 - accuracy)) + Z * deviation * np.array([-1, 1]))
    # However sure the classifier is, about this share of the images may be of a kind that no label has met.
    return float(accuracy), float(max(0, low - 1 / len(right))), float(high)


def _relation(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The intercept and slope that turn a confidence's log odds into those of being right, and their covariance.

    It is a Bayesian logistic regression, in Laplace's approximation.
    """
    confidence, right = evidence.answers
    others = sorted(set(evidence.kinds) - {RANDOM})
    marks = np.repeat(evidence.kinds, right.shape[1])[:, None] == np.array(others, str)
    design, outcomes = np.column_stack([_terms(confidence.flatten()), marks]), right.flatten().numpy()
    deviations = np.array([_INTERCEPT, _SLOPE, *(_FREELY_CHOSEN if kind == USER else _SUGGESTED for kind in others)])
    # Repeats of one image are no more evidence, nor wholly are images of one group. The confidence was calibrated on
    # these same labels, so the prior is no more evidence either.
    share = effective_count(right, evidence.group_ids) / len(right)
    weight, precision = share / right.shape[1], share * np.diag(deviations**-2)
    calibrated = np.eye(len(deviations))[1]
    found = calibrated.copy()
    for _ in range(_NEWTON_STEPS):
        chances = _sigmoid(design @ found)
        curvature = weight * (design.T * chances * (1 - chances)) @ design + precision
        slope = weight * design.T @ (outcomes - chances) - precision @ (found - calibrated)
        found += np.linalg.solve(curvature, slope).clip(-0.5, 0.5)
    return found[:2], _SHARED_VARIANCE * np.linalg.inv(curvature)[:2, :2]


def _terms(confidence: Tensor) -> np.ndarray:
    return np.column_stack([np.ones(len(confidence)), confidence.double().logit(1e-4).numpy()])


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def _temperature(logits: Tensor, multilabel: bool, accuracy: float) -> float:
    from scipy.optimize import minimize_scalar

    def error(temperature: float) -> float:
        return abs(
            float(confidence_of(probabilities_of(logits / temperature, multilabel), multilabel).mean()) - accuracy
        )

    return float(minimize_scalar(error, bounds=(0.5, 4), options={"xatol": 0.01}).x)


def _recall(evidence: Evidence, logits: Tensor, probabilities: Tensor) -> list[float]:
    """What the probabilities imply, and the more so what the random labels show, the more of them a class has."""
    said = evidence.as_marks(answers_of(logits, evidence.multilabel))
    implied = (probabilities * said).sum(dim=0) / probabilities.sum(dim=0).clamp(min=1e-9)
    random = evidence.kinds == RANDOM
    present = evidence.as_marks(evidence.targets[random])
    found = evidence.as_marks(answers_of(evidence.logits[random], evidence.multilabel)) & present[:, None]
    hits = found.sum(dim=(0, 1)) / evidence.logits.shape[1]
    return ((hits + _WORTH_OF_MODEL * implied) / (present.sum(dim=0) + _WORTH_OF_MODEL)).clamp(0, 1).tolist()


def _catches(evidence: Evidence, probabilities: Tensor, present: Tensor) -> list[Catch]:
    """The threshold must hold both by the probabilities and for the class's held-out labels."""
    catches, held_out = [], evidence.held_out.mean(dim=1).T.numpy()
    for column, labelled, own in zip(probabilities.T.double().numpy(), held_out, present.T.numpy(), strict=True):
        ascending = np.sort(column)
        implied = ascending[ascending.cumsum().searchsorted((1 - CAUGHT) * ascending.sum())]
        threshold = min(implied, np.quantile(labelled[own], 1 - CAUGHT, method="lower") if own.any() else 1)
        threshold = np.floor(threshold * 1e6) / 1e6  # the table has six decimals
        taken = ascending[ascending >= threshold]
        catches.append(Catch(threshold=threshold, flagged=len(taken) / len(column), precision=taken.mean()))
    return catches


def _warnings(expected: Expected, evidence: Evidence) -> list[str]:
    warnings, total = [], len(evidence.targets)
    if expected.low <= expected.majority:
        verdict = "is no better" if expected.accuracy <= expected.majority else "may be no better"
        answer = "giving the commonest answer" if evidence.multilabel else "guessing the largest class"
        warnings.append(f"The classifier {verdict} than always {answer} (about {expected.majority:.0%} right).")
    if few := [f"{name} ({count})" for name, count in expected.labels.items() if count < _FEW_LABELS]:
        warnings.append(f"These classes have too few labels for their recall to be known: {listing(few)}.")
    if unrecorded := total - sum(map(bool, evidence.chosen_by or ())):
        which = "The labels" if unrecorded == total else f"{unrecorded:,} of the labels"
        warnings.append(
            f"{which} have no chosen_by, so they are taken as a random sample. If they were picked by eye, expect less."
        )
    if expected.random_labels < min(_FEW_RANDOM, total):
        warnings.append(
            f"Only {expected.random_labels} of the labels were drawn at random, so little checks the expected accuracy."
        )
    return warnings
