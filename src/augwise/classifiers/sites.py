"""Several sites at once: the accuracy on a site that was left out, and whether a site gives the class away."""

from __future__ import annotations

import numpy as np
import torch

from augwise.classifiers.estimator import FewLabelClassifier
from augwise.classifiers.intervals import Estimate
from augwise.classifiers.results import Sites
from augwise.classifiers.targets import are_right, strata
from augwise.data.imageset import NO_LABEL, Labels

_MOST_SITES = 20  # more groups than this are patients or parts, which cross-validation covers
_FEWEST_LABELS = 10  # of the typical site
_LEAST_GAIN = 0.1  # over chance, from which a site is said to give the class away
_CLEARLY = 2.5  # standard errors of that gain


def score_sites(estimator: FewLabelClassifier, groups: Labels | None) -> Sites | None:
    """None unless the `groups` of the images that it was fitted on are few and large."""
    if groups is None:
        return None
    training = estimator.training_set_
    site_of = groups.codes[estimator.labelled_rows_]
    known = site_of != NO_LABEL
    sites, sizes = np.unique(site_of[known], return_counts=True)
    if not 2 <= len(sites) <= _MOST_SITES or np.median(sizes) < _FEWEST_LABELS:
        return None

    accuracy = {}
    for site in sites:
        own = torch.from_numpy(site_of == site)
        probe = estimator.fit_probe(training[np.flatnonzero(site_of != site)])
        accuracy[groups.classes[site]] = Estimate.of(are_right(probe.logits(training.unit[own]), training.targets[own]))

    classes = np.unique(strata(training.targets)[known], return_inverse=True)[1]
    counts = np.bincount(classes)
    from_site_alone = _balanced_accuracy_from_sites(site_of[known], classes)
    chance = 1 / len(counts)
    standard_error = np.sqrt((chance * (1 - chance) / counts).sum()) / len(counts)
    confounded = from_site_alone - chance > max(_LEAST_GAIN, _CLEARLY * standard_error)
    return Sites(accuracy=accuracy, from_site_alone=from_site_alone, chance=chance, confounded=bool(confounded))


def _balanced_accuracy_from_sites(sites: np.ndarray, classes: np.ndarray) -> float:
    """Each image is given the class that has the largest share of its other images at that site."""
    table = np.zeros((sites.max() + 1, classes.max() + 1))
    np.add.at(table, (sites, classes), 1)
    own = classes[:, None] == np.arange(table.shape[1])
    shares = (table[sites] - own) / (table.sum(axis=0) - own).clip(min=1)
    right = shares.argmax(axis=1) == classes
    return float(np.mean(np.bincount(classes, right) / np.bincount(classes)))
