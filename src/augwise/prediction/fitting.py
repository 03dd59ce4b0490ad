"""Fit, validate and calibrate a classifier on a data set's labels."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from augwise.data.imageset import NO_LABEL, Labels, evenly_spaced
from augwise.embeddings.chunks import rows_of
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, listing
from augwise.evaluation.cross_validation import Folded, untuned_probe
from augwise.evaluation.intervals import Estimate
from augwise.models.encoder import Encoder
from augwise.prediction import classifier as classifiers
from augwise.prediction.classifier import Card, Classifier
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
