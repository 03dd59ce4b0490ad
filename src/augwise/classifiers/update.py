"""A new classifier from a saved one and a few new labels, without the old images.

The saved weights are the prior. On images like the old ones they move only as far as they would have if the new labels
had been among the old. At a new site they are a rough guess, and the new labels decide how much of it to keep.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from augwise.classifiers.calibration import USUAL_BLEND
from augwise.classifiers.conventions import as_features, as_labels
from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.linear import LinearProbe
from augwise.classifiers.metric import NeighbourMetric
from augwise.classifiers.offsets import logit_offsets
from augwise.classifiers.regression import USUAL_PENALTY, left_out_errors, losses_at_best_sharpness
from augwise.classifiers.saved import Classifier
from augwise.classifiers.targets import (
    as_marks,
    classes_among,
    differ,
    labelled_rows,
    probabilities_of,
    strata,
    targets_of,
)
from augwise.classifiers.training_set import TrainingSet, Views
from augwise.data.imageset import Findings, Labels, evenly_spaced

# Fewer labels cannot say how accurate the classifier is.
FEWEST_TO_VALIDATE = 10
# Logits are about this many times the outputs of ridge regression.
_LOGIT_SCALE = float(USUAL_BLEND[0])
# The images from which the offsets are found.
_MOST_SAMPLED = 3000
# The spread keeps this many axes at most, and has this many images for each, so that no axis is one image's own.
_MOST_AXES = 64
_IMAGES_PER_AXIS = 4
# Of a view, beside its image's 1.
_VIEW_WEIGHT = 0.25
# A class that the saved classifier never learnt starts this far below an average logit.
_UNLEARNT_LOGIT = -2.0

# On images like the old ones. The variance of a logit, per unit of ridge regression's uncertainty. With this one, a
# missed defect is learnt about as well as by fitting on the old and the new labels together.
_LOGIT_VARIANCE = 32.0
# The log loss curves by no more than this, so steps that assume it always converge.
_CURVATURE = 0.5
_DESCENT_STEPS = 100

# At a new site. These were chosen on made-up laboratories: training images under strong, combined changes.
_TRUSTS = (0.0, 0.5, 1.0, 1.5)  # factors on the saved classifier's outputs
_PENALTIES = (0.1, 0.4, 1.6)
_EVIDENCE = 0.25  # of a label in the choice among those, since leave-one-out losses are not independent
_MOST_FOR_CHOOSING = 600  # labels: leaving one out costs the cube of their number
_OUTPUT_WEIGHT = 0.5  # of the saved outputs as features, beside the embedding's 1. It lets classes trade places.
_INTERCEPT_WEIGHT = 0.1  # small, or the commonest class would swallow those with one label
_BALANCE = 1.0  # a label weighs its class's count to minus this power


@dataclass(frozen=True)
class Prior:
    """What a saved classifier knows, for the images that it is to be updated on."""

    classes: list[str]
    multilabel: bool
    metric: NeighbourMetric  # of the new images. It keeps the old centre unless the site is new.
    probe: LinearProbe  # its logits, from that metric's unit embeddings
    spread: Tensor  # see `spread_of`
    labels: int  # as how many it counts
    new_site: bool
    output_spread: float  # how far its logits lie from their mean, on the new images

    @classmethod
    def of(cls, saved: Classifier, features: Tensor, metric: NeighbourMetric, new_site: bool) -> Prior:
        """The `metric` is centred on the new images at a new site, and else on the saved classifier's `mean`."""
        info = saved.info
        sample = features[evenly_spaced(np.arange(len(features)), _MOST_SAMPLED)]
        unit = metric.unit(sample)
        weight = saved.weight / info.temperature
        bias = saved.bias / info.temperature
        if new_site and saved.mean is not None:
            # The same logits from the new centre, as nearly as a linear probe can give them.
            logits = saved.logits(sample)
            lengths = [(sample - centre).norm(dim=1).mean() for centre in (metric.mean, saved.mean)]
            weight = weight * lengths[0] / lengths[1].clamp(min=1e-12)
            bias = (logits - unit @ weight).mean(dim=0)
            bias = bias - logit_offsets(unit @ weight + bias, saved.multilabel)
        if not saved.multilabel:
            weight = weight - weight.mean(dim=1, keepdim=True)
            bias = bias - bias.mean()

        labels = sum(info.expected.labels.values()) if info.expected else FEWEST_TO_VALIDATE
        return cls(
            classes=info.classes,
            multilabel=saved.multilabel,
            metric=metric,
            probe=LinearProbe(weight, bias),
            spread=spread_of(metric.sample) if new_site or saved.spread is None else saved.spread,
            labels=FEWEST_TO_VALIDATE if new_site else info.labels or labels,
            new_site=new_site,
            output_spread=float((unit @ weight).var(dim=0, correction=0).sum().sqrt().clamp(min=1e-6)),
        )

    def probe_for(self, class_count: int) -> LinearProbe:
        """With further classes after its own."""
        added = (0, class_count - len(self.classes))
        return LinearProbe(pad(self.probe.weight, added), pad(self.probe.bias, added, value=_UNLEARNT_LOGIT))


def spread_of(unit: Tensor) -> Tensor:
    """[axis, feature]: the main axes of embeddings of unit length, each as long as their root mean square along it."""
    count = min(_MOST_AXES, len(unit) // _IMAGES_PER_AXIS, unit.shape[1] - 1)
    if count == 0:
        return unit[:0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, lengths, axes = torch.svd_lowrank(unit, min(2 * count, unit.shape[1]))
    return (axes[:, :count] * lengths[:count]).T / len(unit) ** 0.5


class UpdatedClassifier(FewLabelClassifier):
    """A `FewLabelClassifier` that starts from a `prior`, and so needs no label of some classes, or none at all.

    `validated_` says whether the labels were enough for cross-validation. If not, there is no `expected_`.
    """

    def __init__(self, prior: Prior, repeats: int = 3) -> None:
        super().__init__(repeats)
        self.prior = prior

    def fit(
        self,
        X: ArrayLike | Tensor,
        y: ArrayLike | Labels | Findings | None,
        groups: ArrayLike | None = None,
        chosen_by: Sequence[str] | None = None,
        *,
        views: Views | None = None,
        test: np.ndarray | None = None,
        metric: NeighbourMetric | None = None,
    ) -> Self:
        """As the other's, but `y` may be None, and the metric is the prior's."""
        features = as_features(self, X, fitting=True)
        labels = as_labels(_no_labels(self.prior, len(features)) if y is None else y, len(features))[0]
        rows = labelled_rows(labels, without=test)
        names = self._classes_for(labels, rows)
        targets = targets_of(labels, rows, names)
        self.validated_ = can_be_validated(targets, None if groups is None else np.asarray(groups)[rows])
        # A few labels, or those of one class, may be the mistakes that someone noticed. They say nothing of the rest.
        self._from_afar = self.prior.new_site and len(rows) >= FEWEST_TO_VALIDATE and differ(targets)
        if self.validated_:
            return super().fit(features, labels, groups, chosen_by, views=views, test=test, metric=self.prior.metric)

        self.classes_ = np.array(names, dtype=object)
        self.multilabel_ = self.prior.multilabel
        self.labelled_rows_ = rows
        self.metric_ = self.prior.metric
        unit = self.metric_.unit(features[rows])
        self.training_set_ = TrainingSet(unit, targets, len(names), None, Views.none(features.shape[1]))
        self._blend = USUAL_BLEND[:1]
        self.probe_ = self.fit_probe(self.training_set_)
        self.label_distributions_ = self._probabilities(features).numpy()
        self.expected_ = None  # type: ignore[assignment]
        self.changes_ = {}
        self.doubted_ = []
        self.unvalidated_classes_ = []
        return self

    def _classes_for(self, labels: Labels | Findings, rows: np.ndarray) -> list[str]:
        return list(dict.fromkeys([*self.prior.classes, *classes_among(labels, rows)]))

    def _choose_blend(self, held_out: Tensor, targets: Tensor) -> Tensor:
        """On images like the old ones, the old calibration rests on more labels."""
        return super()._choose_blend(held_out, targets) if self._from_afar else USUAL_BLEND[:1]

    def _fit_members(self, training: TrainingSet) -> LinearProbe:
        if self._from_afar:
            return _fit_at_new_site(self.prior, training)
        probe = _fit_at_old_site(self.prior, training)
        return LinearProbe(probe.weight / _LOGIT_SCALE, probe.bias / _LOGIT_SCALE)


def can_be_validated(targets: Tensor, groups: np.ndarray | None) -> bool:
    return len(targets) >= FEWEST_TO_VALIDATE and differ(targets) and (groups is None or len(np.unique(groups)) > 1)


def _no_labels(prior: Prior, count: int) -> Labels | Findings:
    nothing = [None] * count
    return Findings.from_sets(nothing) if prior.multilabel else Labels.from_names(nothing)


def _fit_at_old_site(prior: Prior, training: TrainingSet) -> LinearProbe:
    """Logistic regression whose weights are held to the old ones, most firmly where the old images varied most.

    This is Laplace's approximation, as in elastic weight consolidation (Kirkpatrick et al. 2017).
    """
    old = prior.probe_for(training.class_count)
    if not len(training):
        return old
    unit, rows, weights = _with_views(training)
    marks = as_marks(training.targets[rows], training.class_count).float()
    freedom = _freedom(prior)
    points = unit @ freedom
    solver = _ridge_solver(points, 1 / (_CURVATURE * weights))

    old_logits = old.logits(unit)
    change = torch.zeros(points.shape[1], training.class_count)
    for _ in range(_DESCENT_STEPS):
        moved = points @ change
        errors = marks - probabilities_of(old_logits + moved, training.multilabel)
        change = solver @ (moved + errors / _CURVATURE)
    return LinearProbe(old.weight + freedom @ change, old.bias)


def _freedom(prior: Prior) -> Tensor:
    """[feature, feature]: the square root of the covariance of the old weights."""
    count, features = prior.spread.shape
    variances = prior.spread.square().sum(dim=1)
    others = (1 - variances.sum()).clamp(min=0) / (features - count)
    along = (_LOGIT_VARIANCE / (prior.labels * variances + USUAL_PENALTY)).sqrt()
    across = (_LOGIT_VARIANCE / (prior.labels * others + USUAL_PENALTY)).sqrt()
    axes = torch.nn.functional.normalize(prior.spread)
    return across * torch.eye(features) + axes.T @ ((along - across)[:, None] * axes)


def _fit_at_new_site(prior: Prior, training: TrainingSet) -> LinearProbe:
    """Ridge regression on what the old outputs get wrong, averaged over how far those are trusted."""
    old = prior.probe_for(training.class_count)
    old = LinearProbe(old.weight / _LOGIT_SCALE, old.bias / _LOGIT_SCALE)
    by_neighbours = prior.metric.maps(prior.metric.given_weights)[0]
    mapping = torch.cat([by_neighbours, _OUTPUT_WEIGHT**0.5 * prior.probe.weight / prior.output_spread], dim=1)

    unit, rows, weights = _with_views(training)
    weights = weights * _class_weights(training)[rows]
    points = pad(unit @ mapping, (0, 1), value=_INTERCEPT_WEIGHT**0.5)
    outputs = training.outputs(rows)
    old_outputs = old.logits(unit)
    shares = _shares_of_settings(training, points, outputs, old_outputs, weights)

    solution = torch.zeros(points.shape[1], training.class_count)
    for penalty, by_trust in zip(_PENALTIES, shares, strict=True):
        aims = by_trust.sum() * outputs - (by_trust @ torch.tensor(_TRUSTS)) * old_outputs
        solution += _ridge_solver(points, penalty / weights) @ aims
    trust = shares.sum(dim=0) @ torch.tensor(_TRUSTS)
    weight = trust * old.weight + mapping @ solution[:-1]
    return LinearProbe(weight, trust * old.bias + _INTERCEPT_WEIGHT**0.5 * solution[-1])


def _shares_of_settings(
    training: TrainingSet, points: Tensor, outputs: Tensor, old_outputs: Tensor, weights: Tensor
) -> Tensor:
    """[penalty, trust], by how well each predicts labels that are left out. The first rows are the images."""
    few = evenly_spaced(np.arange(len(training)), _MOST_FOR_CHOOSING)
    kernel = points[few] @ points[few].T
    groups = None if training.groups is None else training.groups[few]
    losses = torch.empty(len(_PENALTIES), len(_TRUSTS))
    for row, penalty in enumerate(_PENALTIES):
        for column, trust in enumerate(_TRUSTS):
            errors = left_out_errors(kernel, (outputs - trust * old_outputs)[few], penalty / weights[few], groups)
            losses[row, column] = losses_at_best_sharpness(outputs[few] - errors, training.targets[few]).sum()
    return (-_EVIDENCE * losses).flatten().softmax(dim=0).view(losses.shape)


def _class_weights(training: TrainingSet) -> Tensor:
    """[image], 1 on average."""
    classes = torch.from_numpy(strata(training.targets))
    weights = classes.bincount()[classes] ** -_BALANCE
    return weights / weights.mean()


def _with_views(training: TrainingSet) -> tuple[Tensor, np.ndarray, Tensor]:
    """The embeddings of the images and then of their views, the image that each shows, and its weight."""
    views = training.views
    weights = torch.cat([torch.ones(len(training)), torch.full((len(views),), _VIEW_WEIGHT)])
    return torch.cat([training.unit, views.features]), np.concatenate([np.arange(len(training)), views.rows]), weights


def _ridge_solver(points: Tensor, penalties: Tensor) -> Tensor:
    """[column, row]: times the aims, it gives ridge regression's weights. Each row has its own penalty."""
    if len(points) <= points.shape[1]:
        return torch.linalg.solve(points @ points.T + penalties.diag(), points).T
    weighted = points.T / penalties
    return torch.linalg.solve(weighted @ points + torch.eye(points.shape[1]), weighted)
