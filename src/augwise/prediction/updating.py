"""`predict --update`: from a saved classifier, new images and any labels of them to a new classifier."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from augwise.classifiers.changes import changes_for
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.module import ImageClassifier
from augwise.classifiers.results import Validation
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import classes_among, differ, labelled_rows, labels_of, own_test, targets_of
from augwise.classifiers.update import FEWEST_TO_VALIDATE, Prior, UpdatedClassifier
from augwise.data.imageset import Findings, ImageSet, Labels
from augwise.drift.detection import detect_drift
from augwise.drift.results import Drift
from augwise.drift.statistics import measure_statistics
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, listing
from augwise.prediction.answers import probabilities_for
from augwise.prediction.decisions import DecisionRule
from augwise.prediction.fitting import Fitted, describe_images, validation_of, views_of
from augwise.prediction.results import Update
from augwise.views.policy import Policy

# Fewer images cannot describe a site. They are taken as additions to the old one.
_FEWEST_FOR_SITE = 30


@dataclass(frozen=True)
class Start:
    prior: Prior
    drift: Drift  # of the new images, from those that the saved classifier was fitted on


def start_from(saved: Classifier, embedder: Embedder) -> Start:
    """What the saved classifier knows of the embedder's images."""
    if saved.mean is None:
        raise InputError(
            "This classifier was saved by the first release, and holds too little to start from. "
            "Fit it again on its labels."
        )
    images, features = embedder.images, embedder.features
    drift = Drift.unchecked()
    if saved.reference is not None:
        probabilities = probabilities_for(saved, features)
        drift = detect_drift(saved.reference, features, measure_statistics(embedder), probabilities, images.group_ids)
    may_differ = drift.detected or saved.reference is None
    new_site = may_differ and _stands_for_a_site(images, _labels_for(saved, images))
    metric = NeighbourMetric.of_images(embedder, None if new_site else saved.mean)
    return Start(Prior.of(saved, features, metric, new_site), drift)


def update_classifier(
    shipped: ImageClassifier, embedder: Embedder, policy: Policy | None, rule: DecisionRule
) -> Fitted:
    """On every new label but those of the user's own test split."""
    saved, images = shipped.classifier, embedder.images
    labels = _labels_for(saved, images)
    rows = labelled_rows(labels, without=own_test(images))
    added = [name for name in (classes_among(labels, rows) if labels else ()) if name not in saved.info.classes]
    rule.check([*saved.info.classes, *added])
    if added:
        embedder.progress.notice(f"These classes are new to the classifier, and are added: {listing(added)}.")

    start = start_from(saved, embedder)
    prior = start.prior
    changes = changes_for(embedder, policy) if prior.new_site else []
    views = views_of(embedder, changes, labels, rows) if labels and len(rows) >= FEWEST_TO_VALIDATE else None
    estimator = UpdatedClassifier(prior)
    estimator.fit(embedder.features, labels, images.group_ids, images.chosen_by, views=views, test=own_test(images))

    reference = saved.reference
    if prior.new_site:
        reference = describe_images(embedder, estimator, changes, views)
    info = saved.info.model_copy(
        update=dict(_validation(saved, estimator, images, rule))
        | {
            "classes": estimator.classes_.tolist(),
            "temperature": 1.0,
            "labels": prior.labels + len(rows),
            "reference": reference and reference.info,
            "automatic": None,
            "least_similarity": None,
        }
    )
    if info.min_accuracy is not None and info.automatic_shares is None and rule.min_accuracy is None:
        info.min_accuracy = None
        embedder.progress.notice("There are too few new labels to keep --min-accuracy, so no answer is marked unsure.")
    # The expected accuracy is that of the likeliest answers, and the rule then moves it by the thresholds.
    rule = replace(rule, thresholds=saved.info.thresholds if rule.thresholds is None else rule.thresholds)
    if estimator.validated_:
        info.thresholds = {}
    probe = estimator.probe_
    classifier = Classifier(
        info,
        probe.weight,
        probe.bias,
        prior.metric.mean,
        reference=reference,
        spread=prior.spread,
        close_up=saved.close_up,
    )
    classifier = rule.applied_to(classifier, torch.from_numpy(estimator.label_distributions_))
    update = Update(labels=len(rows), new_site=prior.new_site, validated=estimator.validated_, drift=start.drift)
    return Fitted(images, estimator, classifier, update)


def _labels_for(saved: Classifier, images: ImageSet) -> Labels | Findings | None:
    labels = labels_of(images, saved.multilabel)
    if isinstance(labels, Findings) and not saved.multilabel:
        raise InputError(
            f"The labels of {images.name} are findings, but the classifier gives each image one class. "
            "Give one class for each image, or fit a new classifier on the findings."
        )
    return labels


def _stands_for_a_site(images: ImageSet, labels: Labels | Findings | None) -> bool:
    """A folder of one class, such as the missed defects, differs from the old images and is still no new site."""
    rows = labelled_rows(labels)
    if len(images) - len(rows) >= _FEWEST_FOR_SITE:
        return True
    varied = labels is not None and differ(targets_of(labels, rows, list(labels.classes)))
    return varied and len(images) >= _FEWEST_FOR_SITE


def _validation(saved: Classifier, estimator: UpdatedClassifier, images: ImageSet, rule: DecisionRule) -> Validation:
    """From the new labels if they are enough. Else the old scores, as long as they are of such images and classes."""
    old = Validation(**{name: getattr(saved.info, name) for name in Validation.model_fields})
    still_hold = not estimator.prior.new_site and np.array_equal(estimator.classes_, saved.info.classes)
    if not estimator.validated_:
        return old if still_hold else Validation(task=old.task)
    found = validation_of(estimator, images, saved.info.thresholds | (rule.thresholds or {}))
    found.part_weights = None
    return found
