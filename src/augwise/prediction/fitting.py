"""Fit, validate and calibrate a classifier on a data set's labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise.data.imageset import NO_LABEL, Findings, Labels, evenly_spaced
from augwise.data.splits import folds
from augwise.embeddings.chunks import rows_of
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, listing
from augwise.evaluation.cross_validation import Folded, untuned_probe
from augwise.evaluation.intervals import Estimate
from augwise.evaluation.linear import LogisticProblem
from augwise.models.encoder import Encoder
from augwise.prediction import classifier as classifiers
from augwise.prediction.classifier import Card, Classifier
from augwise.prediction.expectation import RANDOM, Expected
from augwise.prediction.review import Flagged, flagged, likely_wrong
from augwise.progress import Progress

_MOST_CROSS_VALIDATED = 20_000


@dataclass
class Fitted:
    classifier: Classifier
    # The cross-validated images, and their probabilities from probes that saw nothing of their group.
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    held_out: Tensor = field(default_factory=lambda: torch.zeros(0))
    doubted: dict[int, Flagged] = field(default_factory=dict)
    test: Estimate | None = None


def fit_classifier(encoder: Encoder, embedder: Embedder, progress: Progress) -> Fitted:
    """On every label but those of the user's own test split."""
    images = embedder.images
    target = images.target or Labels((), np.full(len(images), NO_LABEL))
    test = target.among(images.indices("test"))[: 0 if images.held_out else None]
    known = np.setdiff1d(target.among(np.arange(len(images))), test)
    present, group_ids = np.unique(target.codes[known]), images.group_ids_of(known)
    if len(present) < 2 or (group_ids is not None and len(np.unique(group_ids)) < 2):
        raise InputError(f"{images.name} needs labels of two classes and two groups outside its test split. Add some.")
    classes, features = [target.classes[code] for code in present], embedder.features
    codes = torch.from_numpy(np.where(np.isin(target.codes, present), present.searchsorted(target.codes), NO_LABEL))
    rows = evenly_spaced(known, _MOST_CROSS_VALIDATED)
    folded = Folded(features[rows], codes[rows], images.group_ids_of(rows), classes, embedder.recorrelation)
    if not (judged := classifiers.judged(folded)).all():
        lonely = listing(classes[code] for code in folded.codes[~judged].unique())
        progress.notice(f"These classes have one labelled image or group, so they cannot be validated: {lonely}.")
    temperature = classifiers.calibrate(folded)
    card = Card(
        classes=classes,
        encoder=classifiers.fingerprint(encoder),
        value_range=images.value_range,
        temperature=temperature,
        cross_validation=folded.summary(["linear"]),
        calibration=classifiers.bands(folded, temperature),
    )
    probe = untuned_probe(rows_of(features, known), codes[known], len(classes), embedder.recorrelation)
    classifier = Classifier(probe, card)
    fitted = Fitted(classifier, rows, (folded.logits / temperature).softmax(dim=2).mean(dim=1))
    for row in likely_wrong(fitted.held_out, folded.codes):
        if judged[row]:
            index = int(rows[row])
            fitted.doubted[index] = flagged(images.ids[index], fitted.held_out[row], classes, int(codes[index]))
    if len(test):
        fitted.test = Estimate.of(classifier.probe.predict(features[test]) == codes[test], images.group_ids_of(test))
    return fitted


@dataclass(frozen=True)
class Fit:
    classes: list[str]  # those that have a label
    probabilities: Tensor  # [image, class]; a labelled image's come from probes that saw nothing of its group
    doubted: list[int]  # labelled images, the least believable first
    expected: Expected | None  # on the images that have no label


def quick_fit(
    features: Tensor,
    labels: Labels | Findings,
    *,
    chosen_by: Sequence[str] | None = None,
    group_ids: np.ndarray | None = None,
    parts: Sequence[tuple[str, int]] = (),
) -> Fit | None:
    """Fit on the labels so far. None until they tell two classes apart.

    `features` [image, feature], `labels`, `chosen_by` ("" where nothing is recorded) and `group_ids` cover every
    image, labelled or not. `parts` are the encoder's.
    """
    if isinstance(labels, Findings):
        rows, classes = np.flatnonzero(labels.known), list(labels.classes)
        targets, strata = torch.from_numpy(labels.present[rows]), labels.present[rows].argmax(axis=1)
    else:
        rows = np.flatnonzero(labels.codes != NO_LABEL)
        present, strata = np.unique(labels.codes[rows], return_inverse=True)
        classes, targets = [labels.classes[code] for code in present], torch.from_numpy(strata)
    if len(rows) < 2 or len(targets.unique(dim=0)) < 2:
        return None
    unit = normalize(features - features.mean(dim=0))

    def probabilities_of(kept: np.ndarray, queries: Tensor) -> Tensor:
        probe = LogisticProblem(unit[rows[kept]], targets[kept], len(classes), False).solve(1 / (30 * kept.sum()))
        return probe.logits(queries).sigmoid() if targets.ndim == 2 else probe.logits(queries).softmax(dim=1)

    probabilities = probabilities_of(np.ones(len(rows), bool), unit)
    assignment = folds(strata, None if group_ids is None else group_ids[rows], 5)
    for fold in np.unique(assignment)[: 5 * (assignment.max() > 0)]:
        probabilities[rows[assignment == fold]] = probabilities_of(assignment != fold, unit[rows[assignment == fold]])
    if targets.ndim == 2:
        return Fit(classes, probabilities, [], None)
    drawn = np.array([chosen_by is None or chosen_by[row] in ("", RANDOM) for row in rows])
    right, expected = (probabilities[rows].argmax(dim=1) == targets)[drawn], None
    if len(right):
        found = Estimate.of(right)
        recall = {classes[code]: float(right[targets[drawn] == code].double().mean()) for code in set(strata[drawn])}
        expected = Expected(accuracy=found.accuracy, low=found.low, high=found.high, recall=recall)
    return Fit(classes, probabilities, rows[likely_wrong(probabilities[rows], targets)].tolist(), expected)
