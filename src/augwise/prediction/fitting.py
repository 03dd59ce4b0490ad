"""The one way to a classifier: from embedded images, their labels, and perhaps a saved classifier to start from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.changes import Change, changes_for, embed_views
from augwise.classifiers.fitting import Fit, Foregone, Relabel, TooFewLabelsError, fit_labels, require_enough_labels
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.prior import FEWEST_TO_VALIDATE, Prior, rows_to_compare
from augwise.classifiers.saved import Classifier, ClassifierInfo
from augwise.classifiers.targets import classes_among, labelled_rows, labels_of, link_of, own_test, target_for
from augwise.classifiers.training_set import Views
from augwise.classifiers.validation import changes_of
from augwise.data.imageset import Findings, ImageSet, Labels, evenly_spaced
from augwise.data.scale import Numbers
from augwise.drift.reference import MOST_IMAGES, KnownChange, Reference
from augwise.drift.results import Drift
from augwise.drift.statistics import measure_changed, measure_statistics
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.registry import EncoderStamp
from augwise.prediction.decisions import AS_IT_IS, DecisionRule
from augwise.views.policy import Policy

# A classifier without evidence cannot find these anew. A few more labels of the same images leave them true.
_PROMISES = ("expected", "robustness", "operating_points", "automatic_shares")
_IMAGES_FOR_A_MOVE = 16  # enough for a mean


@dataclass(frozen=True)
class Embedded:
    """Images as a classifier sees them. Each array has a row for each."""

    features: Tensor
    statistics: Tensor  # of their pixels, for the drift test
    metric: NeighbourMetric
    groups: np.ndarray | None = None
    test: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # rows that are not learnt from
    embedder: Embedder | None = None  # that made them, and can make views of them
    taught: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # rows whose labels the encoder learnt
    foregone: Foregone = field(default_factory=dict)  # what it would have learnt of some rows, but for their labels

    @classmethod
    def of(cls, embedder: Embedder) -> Embedded:
        images = embedder.images
        metric = NeighbourMetric.of_images(embedder)
        assert isinstance(embedder.network, Encoder)
        spec = embedder.network.spec
        return cls(
            embedder.features,
            measure_statistics(embedder),
            metric,
            images.group_ids,
            own_test(images),
            embedder,
            spec.learnt_rows(images),
            spec.foregone_answers(images),
        )

    def groups_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.groups is None else self.groups[rows]


class Update(BaseModel):
    """How a saved classifier was brought up to date."""

    labels: int  # the new ones
    new_site: bool  # it was moved to these images. Else it is still for images like the old ones.
    validated: bool  # the new labels were enough to say how accurate it is
    drift: Drift  # of these images from the old ones
    added: list[str] = []  # classes that it did not have
    kept: list[str] = []  # classes that got no new label


@dataclass(frozen=True)
class Fitted:
    classifier: Classifier
    fit: Fit
    update: Update | None  # if it started from a saved one

    @property
    def probabilities(self) -> Tensor:
        """[image, class]. Those of a labelled image are cross-validated."""
        return self.fit.probabilities

    @property
    def doubted(self) -> list[int]:
        return self.fit.doubted


def fit(
    embedded: Embedded,
    labels: Labels | Findings | None,
    prior: Classifier | None = None,
    *,
    chosen_by: Sequence[str] | None = None,
    rule: DecisionRule = AS_IT_IS,
    robust: Policy | None = None,
    encoder: Encoder | None = None,
    relabel: Relabel | None = None,
) -> Fitted:
    """A whole classifier, every figure of which is of its own answers. It keeps the `prior`'s classes and rules.

    Given the `encoder`, it is one to save: it learns from views under `robust`, describes its images and names its
    model. Without, it is a quick draft that guides labelling, and needs no `embedder`. Labels that `relabel` inferred
    from those of groups say nothing of the accuracy on an image, so then it promises none.
    """
    old_classes = prior.info.classes if prior else []
    rows = labelled_rows(labels, without=embedded.test)
    added = [name for name in classes_among(labels, rows) if name not in old_classes]
    rule.check([*old_classes, *added], target_for(labels, rows, prior.target if prior else None))

    drift, new_site = _compare(embedded, labels, prior, added) if prior else (None, False)
    describes_images = encoder is not None and (prior is None or new_site)
    changes, views = _views(embedded, labels, rows, robust) if describes_images else ([], None)
    found = fit_labels(
        embedded.features,
        labels,
        embedded.groups,
        chosen_by,
        views=views,
        test=embedded.test,
        taught=embedded.taught,
        foregone=embedded.foregone,
        metric=embedded.metric,
        sites=embedded.embedder.images.groups if embedded.embedder else None,
        prior=_start_from(prior) if prior else None,
        new_site=new_site,
        repeats=3 if encoder else 1,
        relabel=relabel,
    )

    reference = None
    if describes_images:
        reference = _describe(embedded, found, changes, views)
    elif encoder and prior and prior.reference:
        reference = _with_classes(prior.reference, embedded, labels, rows, added)
    keeps_promises = prior and prior.evidence is None and not new_site and not added
    info = ClassifierInfo(
        **_provenance(encoder, embedded.embedder, prior),
        **({name: getattr(prior.info, name) for name in _PROMISES} if prior and keeps_promises else {}),
        task=found.target.task,
        link=link_of(found.target),
        part_weights=found.part_weights,
        classes=found.classes,
        labels=found.label_count,
        thresholds=prior.info.thresholds if prior else {},
        min_accuracy=prior.info.min_accuracy if prior else None,
    )
    classifier = Classifier(
        info,
        found.probe.weight,
        found.probe.bias,
        found.mean,
        reference=reference,
        spread=found.spread,
        evidence=None if relabel else found.evidence,
        close_up=encoder.close_up if encoder else None,
    )
    update = None
    if drift is not None:
        update = Update(
            labels=len(rows), new_site=new_site, validated=found.validated, drift=drift, added=added, kept=found.kept
        )
    return Fitted(rule.applied_to(classifier), found, update)


def checked_labels(images: ImageSet) -> Labels | Findings:
    """Those of a first fit, refused before anything is embedded."""
    labels = labels_of(images)
    rows = labelled_rows(labels, without=own_test(images))
    where = f"{images.name}, outside its test split" if len(own_test(images)) else images.name
    if labels is None or not len(rows):
        raise InputError(f"There is no label to learn from in {where}. augwise suggest chooses the images to label.")
    try:
        require_enough_labels(labels, rows, images.group_ids_of(rows))
    except TooFewLabelsError as error:
        one_class = len(classes_among(labels, rows)) < 2 and not isinstance(labels, Numbers)
        hint = " To learn from good images alone, use augwise anomalies MODEL DATA." if one_class else ""
        raise InputError(f"Cannot fit a classifier on {where}. {error}{hint}") from None
    return labels


def _start_from(saved: Classifier) -> Prior:
    if saved.mean is None:
        raise InputError(
            "This classifier was saved by the first release, and holds too little to start from. "
            "Fit it again on its labels."
        )
    probe = LinearProbe(saved.weight, saved.bias)
    return Prior(saved.target, saved.info.classes, saved.mean, probe, saved.spread, saved.info.labels, saved.evidence)


def _compare(
    embedded: Embedded, labels: Labels | Findings | None, prior: Classifier, added: list[str]
) -> tuple[Drift, bool]:
    """Their drift from the prior's images, and whether that is a new site. A new class or a frozen camera is none."""
    typical = rows_to_compare(_start_from(prior), embedded.features, labels)
    if added and not len(typical):
        return Drift(checked=False), False
    rows = typical if len(typical) else np.arange(len(embedded.features))
    drift = prior.drift(embedded.features[rows], embedded.statistics[rows], embedded.groups_of(rows))
    may_differ = prior.reference is None or (drift.detected and "frozen" not in drift.codes)
    return drift, may_differ and len(typical) > 0


def _views(
    embedded: Embedded, labels: Labels | Findings | None, rows: np.ndarray, robust: Policy | None
) -> tuple[list[Change], Views | None]:
    embedder = embedded.embedder
    if embedder is None or labels is None:
        return [], None
    if len(untaught := np.setdiff1d(rows, embedded.taught)) >= FEWEST_TO_VALIDATE:
        rows = untaught  # only these can show what a change costs
    target = target_for(labels)
    changes = changes_for(embedder, robust)
    return changes, embed_views(embedder, changes, rows, target.strata(target.truth(labels, rows, labels.classes)))


def _describe(embedded: Embedded, found: Fit, changes: list[Change], views: Views | None) -> Reference:
    """The summaries that later images are compared with, from a bounded sample."""
    others = np.setdiff1d(np.arange(len(embedded.features)), np.union1d(found.rows, embedded.test))
    with_views = found.rows[:0] if views is None else views.rows
    sample = [evenly_spaced(found.rows, MOST_IMAGES), evenly_spaced(others, MOST_IMAGES), with_views]
    rows = np.unique(np.concatenate(sample))

    scores = changes_of(found.evidence) if found.evidence else {}
    known_changes = []
    for change in changes:
        if embedded.embedder and views and change.apply is not None and change.name in scores:
            own = views.under([change.name])
            statistics = measure_changed(embedded.embedder, own.rows, change.key, change.apply)
            cost, withstood = scores[change.name].balanced_cost, scores[change.name].withstood
            places = rows.searchsorted(own.rows)
            known_changes.append(KnownChange(change.name, places, own.features, statistics, cost, withstood))
    return Reference.fit(
        embedded.features[rows],
        embedded.statistics[rows],
        *found.target.kinds(found.probabilities[rows], found.classes),
        labelled=np.flatnonzero(np.isin(rows, found.rows)),
        groups=embedded.groups_of(rows),
        changes=known_changes,
        untested=_untested_moves(embedded, rows, {change.name for change in known_changes}),
    )


def _untested_moves(embedded: Embedded, rows: np.ndarray, tested: set[str]) -> list[Tensor]:
    """How the other everyday changes move the pixels' statistics, which needs no network."""
    if embedded.embedder is None:
        return []
    some = evenly_spaced(rows, _IMAGES_FOR_A_MOVE)
    return [
        measure_changed(embedded.embedder, some, change.key, change.apply) - embedded.statistics[some]
        for change in changes_for(embedded.embedder)
        if change.apply is not None and change.name not in tested
    ]


def _with_classes(
    reference: Reference, embedded: Embedded, labels: Labels | Findings | None, rows: np.ndarray, added: list[str]
) -> Reference:
    """So that images of the `added` classes are neither unfamiliar nor drift."""
    if labels is None or not added:
        return reference
    target = target_for(labels)
    marks = target.marks(target.truth(labels, rows, added), len(added)).numpy()
    own = marks.any(axis=1)
    return reference.with_classes(embedded.features[rows[own]], embedded.statistics[rows[own]], marks[own])


def _provenance(encoder: Encoder | None, embedder: Embedder | None, prior: Classifier | None) -> dict[str, Any]:
    """Which model it is for, and how files are read for that. A draft is for no model."""
    if encoder is None or embedder is None:
        return {"encoder": ""}
    first = prior.info if prior else embedder.images
    stamp = dict(EncoderStamp.of(encoder))
    return stamp | {"model": encoder.spec.public_name, "value_range": first.value_range, "reading": first.reading}
