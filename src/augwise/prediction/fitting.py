"""Fit the estimator on a data set's labels, and pack it as the classifier that is saved."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from augwise.classifiers.changes import Change, changes_for, embed_views
from augwise.classifiers.estimator import FewLabelClassifier, TooFewLabelsError, require_enough_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.results import OperatingPoint, Validation
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.sites import score_sites
from augwise.classifiers.targets import classes_among, labelled_rows, labels_of, own_test, strata, targets_of
from augwise.classifiers.training_set import Views
from augwise.classifiers.update import spread_of
from augwise.data.imageset import Findings, ImageSet, Labels, evenly_spaced
from augwise.drift.reference import MOST_IMAGES, KnownChange, Reference
from augwise.drift.statistics import measure_changed, measure_statistics
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, listing
from augwise.models.encoder import Encoder
from augwise.prediction.decisions import DecisionRule
from augwise.prediction.results import Update
from augwise.views.policy import Policy

_MOST_WITH_OPERATING_POINTS = 30  # classes, the rarest first: they are the ones that get a threshold


@dataclass(frozen=True)
class Fitted:
    images: ImageSet
    estimator: FewLabelClassifier
    classifier: Classifier
    update: Update | None = None  # if it started from a saved one


def fit_classifier(encoder: Encoder, embedder: Embedder, policy: Policy | None, rule: DecisionRule) -> Fitted:
    """On every label but those of the user's own test split, and on their views under the `policy`."""
    images = embedder.images
    labels = checked_labels(images)
    test = own_test(images)
    rows = labelled_rows(labels, without=test)
    rule.check(classes_among(labels, rows))

    metric = NeighbourMetric.of_images(embedder)
    changes = changes_for(embedder, policy)
    views = views_of(embedder, changes, labels, rows)
    estimator = FewLabelClassifier().fit(
        embedder.features, labels, images.group_ids, images.chosen_by, views=views, test=test, metric=metric
    )
    if estimator.unvalidated_classes_:
        lonely = listing(estimator.unvalidated_classes_)
        embedder.progress.notice(
            f"These classes have one labelled image or group, so they cannot be validated: {lonely}."
        )
    reference = describe_images(embedder, estimator, changes, views)
    return Fitted(images, estimator, _pack(estimator, encoder, images, reference, rule))


def checked_labels(images: ImageSet) -> Labels | Findings:
    """Refused before anything is embedded."""
    labels = labels_of(images)
    rows = labelled_rows(labels, without=own_test(images))
    where = f"{images.name}, outside its test split" if len(own_test(images)) else images.name
    if labels is None or not len(rows):
        raise InputError(f"There is no label to learn from in {where}. augwise suggest chooses the images to label.")
    classes = classes_among(labels, rows)
    try:
        require_enough_labels(targets_of(labels, rows, classes), classes, images.group_ids_of(rows))
    except TooFewLabelsError as error:
        hint = " To learn from good images alone, use augwise anomalies MODEL DATA." if len(classes) < 2 else ""
        raise InputError(f"Cannot fit a classifier on {where}. {error}{hint}") from None
    return labels


def views_of(embedder: Embedder, changes: list[Change], labels: Labels | Findings, rows: np.ndarray) -> Views | None:
    targets = targets_of(labels, rows, list(labels.classes))
    return embed_views(embedder, changes, rows, strata(targets))


def describe_images(
    embedder: Embedder, estimator: FewLabelClassifier, changes: list[Change], views: Views | None
) -> Reference:
    """The summaries that later images are compared with, from a bounded sample."""
    images = embedder.images
    labelled = estimator.labelled_rows_
    others = np.setdiff1d(np.arange(len(images)), np.union1d(labelled, own_test(images)))
    with_views = labelled[:0] if views is None else views.rows
    rows = np.unique(
        np.concatenate([evenly_spaced(labelled, MOST_IMAGES), evenly_spaced(others, MOST_IMAGES), with_views])
    )

    known_changes = []
    for change in changes:
        if views is not None and change.apply is not None and change.name in estimator.changes_:
            own = views.under([change.name])
            statistics = measure_changed(embedder, own.rows, change.key, change.apply)
            cost = estimator.changes_[change.name].balanced_cost
            known_changes.append(KnownChange(change.name, rows.searchsorted(own.rows), own.features, statistics, cost))
    return Reference.fit(
        embedder.features[rows],
        measure_statistics(embedder, rows),
        torch.from_numpy(estimator.label_distributions_[rows]),
        estimator.classes_.tolist(),
        labelled=np.flatnonzero(np.isin(rows, labelled)),
        groups=images.group_ids_of(rows),
        changes=known_changes,
    )


def validation_of(estimator: FewLabelClassifier, images: ImageSet, thresholds: dict[str, float]) -> Validation:
    validation = estimator.validation()
    validation.sites = score_sites(estimator, images.groups)
    validation.operating_points = _operating_points(estimator, thresholds)
    return validation


def _pack(
    estimator: FewLabelClassifier, encoder: Encoder, images: ImageSet, reference: Reference, rule: DecisionRule
) -> Classifier:
    validation = validation_of(estimator, images, rule.thresholds or {})
    info = ClassifierInfo(
        **dict(validation),
        classes=estimator.classes_.tolist(),
        encoder=encoder.fingerprint(),
        heads=encoder.spec.heads,
        size=encoder.spec.size,
        frame=encoder.spec.frame,
        close_up=encoder.close_up.info if encoder.close_up else None,
        value_range=images.value_range,
        reading=images.reading,
        reference=reference.info,
        labels=len(estimator.labelled_rows_),
    )
    probe = estimator.probe_
    metric = estimator.metric_
    classifier = Classifier(
        info,
        probe.weight,
        probe.bias,
        metric.mean,
        reference=reference,
        spread=spread_of(metric.sample),
        close_up=encoder.close_up,
    )
    return rule.applied_to(classifier, estimator.error_rates_.pool)


def _operating_points(estimator: FewLabelClassifier, thresholds: dict[str, float]) -> dict[str, list[OperatingPoint]]:
    rates = estimator.error_rates_
    rarest = rates.pool.sum(dim=0).argsort(stable=True)[:_MOST_WITH_OPERATING_POINTS].tolist()
    classes = estimator.classes_.tolist()
    points = {}
    for place in dict.fromkeys([*rarest, *map(classes.index, thresholds)]):
        name = classes[place]
        own = [thresholds[name]] if name in thresholds else []
        points[name] = rates.operating_points(place, own)
    return points
