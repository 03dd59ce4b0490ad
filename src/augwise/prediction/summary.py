"""From the answers to `predict`'s result: the counts, the scores on labels that were not learnt, and what to check."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.results import Validation
from augwise.classifiers.saved import Classifier
from augwise.classifiers.scoring import score_answers, score_findings
from augwise.classifiers.targets import labelled_rows, labels_of, own_test, targets_of
from augwise.data.imageset import Findings, ImageSet
from augwise.labels.chosen_by import RANDOM
from augwise.prediction.answers import Answers
from augwise.prediction.fitting import Fitted
from augwise.prediction.results import Flagged, Prediction

# What a classifier promises of images like those that it was fitted on.
_PROMISES = ("expected", "robustness", "changes", "operating_points", "automatic_shares", "automatic")


def summarise(answers: Answers, fitted: Fitted | None) -> Prediction:
    images, classifier = answers.images, answers.classifier
    info = classifier.info
    fitted_here = fitted is not None and fitted.images is images
    update = None if fitted is None else fitted.update
    has_unlabelled = len(labelled_rows(labels_of(images))) < len(images)
    counts = (
        answers.labels.sum(dim=0) if classifier.multilabel else answers.labels.bincount(minlength=len(info.classes))
    )
    found = Prediction(
        **{name: getattr(info, name) for name in Validation.model_fields},
        images=len(images),
        skipped=len(images.skipped),
        counts=dict(zip(info.classes, counts.tolist(), strict=True)),
        fitted=fitted is not None,
        close_up=str(info.close_up) if info.close_up else None,
        update=update,
        expected_here=fitted_here and has_unlabelled and (update is None or update.validated),
        drift=answers.drift,
        unfamiliar=int(answers.unfamiliar.sum()),
        thresholds=info.thresholds or None,
        min_accuracy=info.min_accuracy,
        automatic=info.automatic,
        unsure=None if answers.unsure is None else int(answers.unsure.sum()),
        label_next=[_flagged(classifier, images.ids[row], answers.probabilities[row]) for row in answers.label_next],
    )
    points = info.operating_points or {}
    found.operating_points = {name: points[name] for name in points if _matters(name, found)} or None
    # An update that could not be validated keeps the old scores, which are not for images that have drifted.
    drift = update.drift if update and not update.validated else answers.drift
    if drift is not None and drift.detected:
        for name in _PROMISES:
            setattr(found, name, None)

    if fitted is not None:
        found.likely_wrong = _likely_wrong(fitted)
        test = np.intersect1d(own_test(fitted.images), fitted.images.indices("test"))
        _add_scores(found, classifier, fitted.images, torch.from_numpy(fitted.estimator.label_distributions_), test)
        found.test_split = found.test is not None
    if found.test is None and not fitted_here:
        _add_scores(found, classifier, images, answers.probabilities, _fair_sample(images))
    return found


def _matters(name: str, prediction: Prediction) -> bool:
    """The classes that have a threshold, or else the rarer of two, or each of a few findings."""
    if prediction.thresholds:
        return name in prediction.thresholds
    if prediction.task == "multilabel":
        return len(prediction.counts) <= 2
    return len(prediction.counts) == 2 and name == next(iter(prediction.operating_points or ()))


def _fair_sample(images: ImageSet) -> np.ndarray:
    """The images whose labels may score a classifier: a test split if there is one, and none that was suggested."""
    rows = np.flatnonzero(np.isin(images.chosen_by, ("", RANDOM)))
    labelled_test = np.intersect1d(own_test(images), labelled_rows(labels_of(images)))
    return np.intersect1d(rows, images.indices("test")) if len(labelled_test) else rows


def _add_scores(
    prediction: Prediction, classifier: Classifier, images: ImageSet, probabilities: Tensor, rows: np.ndarray
) -> None:
    labels = labels_of(images, multilabel=True) if classifier.multilabel else images.target
    rows = np.intersect1d(rows, labelled_rows(labels))
    if labels is None or not len(rows):
        return
    classes = classifier.info.classes
    prediction.test = score_answers(classifier.decide(probabilities[rows]), classes, labels, rows, images.group_ids)
    if isinstance(labels, Findings):
        prediction.test_multilabel = score_findings(probabilities[rows], classes, labels, rows, images.group_ids)


def _likely_wrong(fitted: Fitted) -> list[Flagged]:
    images, classifier = fitted.images, fitted.classifier
    rows = np.array(fitted.estimator.doubted_, np.int64)
    labels = labels_of(images, classifier.multilabel)
    if labels is None:
        return []
    given = targets_of(labels, rows, classifier.info.classes)
    probabilities = torch.from_numpy(fitted.estimator.label_distributions_[rows])
    return [_flagged(classifier, images.ids[row], *each) for row, *each in zip(rows, probabilities, given, strict=True)]


def _flagged(classifier: Classifier, path: str, probabilities: Tensor, given: Tensor | None = None) -> Flagged:
    names = classifier.info.classes
    if classifier.multilabel:
        # The finding that is least certain, or most at odds with the given ones, as a choice between two classes.
        urgency = -(probabilities - 0.5).abs() if given is None else (probabilities - given.float()).abs()
        place = int(urgency.argmax())
        names = [names[place], f"no {names[place]}"]
        probabilities = torch.stack([probabilities[place], 1 - probabilities[place]])
        given = None
    first, second = probabilities.topk(2).indices.tolist()
    other = second if given is None else int(given)
    return Flagged(
        path=path,
        label=names[first],
        confidence=float(probabilities[first]),
        other=names[other],
        other_probability=float(probabilities[other]),
    )
