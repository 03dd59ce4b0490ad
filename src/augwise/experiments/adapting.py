"""Our own experiment: the papers' methods continue a pretrained model, as `adapt` does, for equal work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from augwise.classifiers.fitting import Fit, fit_labels
from augwise.data.catalog import Catalog
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder, images_for
from augwise.experiments.datasets import BLOOD, OTHER_LABS, DataSets, in_turns
from augwise.experiments.design import Cell, Experiment, Grid, Probe, Run, Scale
from augwise.experiments.measures import Score
from augwise.models.encoder import Encoder
from augwise.sources import open_catalog
from augwise.views.draw import shuffled
from augwise.views.policy import Policy

_METHODS = {"no training": "none", "SimCLR": "simclr", "ArCL": "arcl", "AAL": "aal", "LooC": "looc"}
_CLEAN = "clean"
_CHANGED = "changed"
_TEST = "test"
_LABS = "other laboratories"
LABELS = 300
_COOL = (0.88, 0.97, 1.1)  # the factors of red, green and blue
_JPEG = Policy.parse("jpeg(min_quality=20,quality=20,p=1)")


def methods(scale: Scale) -> Experiment:
    minutes = scale.pick(paper=10, cpu=2, long=10)
    images = scale.pick(paper=1200, cpu=300, long=1200)
    columns = {
        _CLEAN: (Probe(BLOOD, "clean", (images,)),),
        _CHANGED: (Probe(BLOOD, "changed", (images,)),),
        _TEST: (Probe(BLOOD, "test", (images,)),),
        _LABS: tuple(Probe(lab, "other_lab", (lab, images // 2)) for lab in OTHER_LABS),
    }
    rows = {}
    for row, method in _METHODS.items():
        run = Run(BLOOD, {"method": method, "minutes": minutes, "fast": True}, verb="adapt")
        rows[row] = {column: Cell(run, probes) for column, probes in columns.items()}
    grid = Grid(f"adapt --fast --minutes {minutes}", rows)
    claims = [
        *(
            grid.order(f"Added: on {name} images, SimCLR beats no training", name, "SimCLR", "no training")
            for name in (_CLEAN, _CHANGED)
        ),
        *(
            grid.order(f"Added: on {name} images, ArCL beats SimCLR", name, "ArCL", "SimCLR")
            for name in (_CLEAN, _CHANGED)
        ),
        grid.order("Added: on changed images, ArCL beats AAL", _CHANGED, "ArCL", "AAL"),
        grid.order("Added: on clean images, LooC's colour head beats SimCLR", _CLEAN, "LooC", "SimCLR"),
        grid.order("Added: at other laboratories, ArCL beats SimCLR", _LABS, "ArCL", "SimCLR"),
    ]
    recipe = (
        f"DINOv2-S is adapted to blood cells by each method, for the same work: what two cores do in {minutes} min."
        f" ArCL and AAL have four views, and so half of SimCLR's steps. The classifier of predict is fitted on {LABELS}"
        f" labels, without views. Clean and changed are {images:,} other training images, on which the default"
        " method is chosen. Of the changed ones a third have a colour cast, a third are dark, and a third are JPEG of"
        " quality 20."
        f" Test is {images:,} test images, and the last column has up to {images // 2} cells from each of two other"
        " laboratories. All are balanced accuracies."
    )
    return Experiment("Our trial of ArCL and LooC on a pretrained model", recipe, [grid], claims)


@dataclass
class AdaptedMeasures:
    """Of one adapted encoder. They share its classifier. A probe names one of these methods."""

    encoder: Encoder
    sets: DataSets
    machine: Machine

    def clean(self, count: int) -> Score:
        embedder = self._validation(count)
        return self._score(embedder, embedder.features)

    def changed(self, count: int) -> Score:
        embedder = self._validation(count)
        everything = np.arange(len(embedder.images))
        cool, dark, compressed = (everything[start::3] for start in range(3))
        features = torch.empty(len(everything), self.encoder.dim)
        features[cool] = embedder.clean(cool, change=lambda x: (x * x.new_tensor(_COOL)[:, None, None]).clamp(max=1))
        features[dark] = embedder.clean(dark, change=lambda x: 0.8 * x**1.3)
        features[compressed] = embedder.augmented(compressed, _JPEG, 1)[:, 0]
        return self._score(embedder, features)

    def test(self, count: int) -> Score:
        embedder = self._embedder(self._blood, rows_of(self._blood, "test")[:count])
        return self._score(embedder, embedder.features)

    def other_lab(self, name: str, count: int) -> Score:
        """The classes take turns, since some are rare."""
        catalog = open_catalog(self.sets.ready(name))
        target = catalog.target()
        assert target is not None
        order = shuffled(np.arange(len(catalog.ids)), "other laboratory")
        embedder = self._embedder(catalog, in_turns(order, target.codes)[:count])
        return self._score(embedder, embedder.features)

    @cached_property
    def _blood(self) -> Catalog:
        return open_catalog(self.sets.ready(BLOOD))

    @cached_property
    def _classifier(self) -> Fit:
        embedder = self._embedder(self._blood, rows_of(self._blood, "train")[:LABELS])
        return fit_labels(embedder.features, embedder.images.target, repeats=1)

    def _validation(self, count: int) -> Embedder:
        return self._embedder(self._blood, rows_of(self._blood, "train")[LABELS : LABELS + count])

    def _embedder(self, catalog: Catalog, rows: np.ndarray) -> Embedder:
        sample = catalog.subset(np.sort(rows).tolist(), labelled=True)
        images = images_for(self.encoder.spec, sample, self.sets.progress)
        return Embedder.of(self.encoder, images, self.machine, self.sets.progress)

    def _score(self, embedder: Embedder, features: Tensor) -> Score:
        """The mean recall of the classes that have five images or more."""
        truth = _class_names(embedder)
        right = np.array(self._classifier.classes)[self._classifier.answers(features).numpy()] == truth
        names, counts = np.unique(truth, return_counts=True)
        recalls = [right[truth == name].mean() for name in names[counts >= min(5, counts.max())]]
        return Score(value=float(np.mean(recalls)), images=len(truth))


def rows_of(catalog: Catalog, split: str) -> np.ndarray:
    return shuffled(np.flatnonzero(np.array(catalog.splits) == split), "0/adapt")


def _class_names(embedder: Embedder) -> np.ndarray:
    target = embedder.images.target
    assert target is not None
    return np.array(target.classes)[target.codes]
