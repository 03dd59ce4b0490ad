"""Our own experiment: a student of `finetune` learns from the worse of two views, as ArCL has it, or from both."""

from __future__ import annotations

import csv
import io
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from augwise.experiments import adapting
from augwise.experiments.datasets import BLOOD, OTHER_LABS, DataSets
from augwise.experiments.design import Cell, Experiment, Grid, Probe, Run, Scale
from augwise.experiments.measures import Score
from augwise.sources import open_catalog
from augwise.storage.files import write_bytes

STUDENT = "convnext_atto.d2_in1k"
TEACHER_SIZE = 112
_WORST, _MEAN = "the worst of two views", "the mean of two views"
_CLEAN, _MADE_UP, _LABS = "clean", "made-up laboratories", "other laboratories"
_MADE_UP_LABORATORIES = 10


def views(scale: Scale) -> Experiment:
    minutes = scale.pick(paper=10, cpu=1, long=10)
    images = 1200
    columns = {
        _CLEAN: (Probe(BLOOD, "clean", (images,)),),
        _MADE_UP: (Probe(BLOOD, "made_up", (images,)),),
        _LABS: tuple(Probe(lab, "other_lab", (lab, images // 2)) for lab in OTHER_LABS),
    }
    options = {"student": STUDENT, "ship": "student", "size": TEACHER_SIZE, "minutes": minutes}
    rows = {}
    for row, name in ((_WORST, "worst"), (_MEAN, "mean")):
        run = Run(BLOOD, options | {"views": name}, verb="finetune")
        rows[row] = {column: Cell(run, probes) for column, probes in columns.items()}
    grid = Grid(f"finetune --student {STUDENT} --minutes {minutes}", rows)
    places = {_CLEAN: "on clean images", _MADE_UP: "at made-up laboratories", _LABS: "at other laboratories"}
    claims = [
        grid.order(f"Added: {at}, the worst view beats the mean", name, _WORST, _MEAN) for name, at in places.items()
    ]
    recipe = (
        f"{STUDENT} learns from {adapting.LABELS} labels of blood cells through frozen DINOv2-S at {TEACHER_SIZE} px,"
        f" for the same work: what two cores do in {minutes} min. The worst view needs one backward pass in place of"
        f" two, and so gets a fifth more steps. Clean is {images:,} other training images, some of which the student"
        " has seen without their labels. The made-up laboratories show the same images larger, softer, and in other"
        " stains and backgrounds, by other means than the student's views. The default is chosen on those."
        " The last column has the cells of two real laboratories. All are balanced accuracies."
    )
    return Experiment("Our trial of ArCL's worst view with labels", recipe, [grid], claims, noisy=True)


def labels_file(sets: DataSets) -> Path:
    return sets.folder / f"{BLOOD}-labels.csv"


def write_labels(sets: DataSets) -> None:
    """The labels that the measures fit their classifier on, so that the student learns no other."""
    catalog = open_catalog(sets.ready(BLOOD))
    target = catalog.target()
    assert target is not None
    text = io.StringIO()
    rows = adapting.rows_of(catalog, "train")[: adapting.LABELS].tolist()
    csv.writer(text).writerows([("path", "label"), *((catalog.ids[row], target.name(row)) for row in rows)])
    write_bytes(labels_file(sets), text.getvalue().encode())


class FinetunedMeasures(adapting.AdaptedMeasures):
    def made_up(self, count: int) -> Score:
        embedder = self._validation(count)
        features = torch.empty(len(embedder.images), self.encoder.dim)
        for number in range(min(_MADE_UP_LABORATORIES, len(features))):
            rows = np.arange(number, len(features), _MADE_UP_LABORATORIES)
            features[rows] = embedder.clean(rows, change=partial(made_up_laboratory, number=number))
        return self._score(embedder, features)


def made_up_laboratory(images: Tensor, number: int) -> Tensor:
    """Floats 0..1 [N,3,size,size] under another lens, other stains and another lamp, all of which `number` draws."""
    random = np.random.RandomState(number)  # a frozen generator
    size = images.shape[-1]
    margin = round(size * random.uniform(0.1, 0.28))
    closer = images[..., margin : size - margin, margin : size - margin]
    coarse = interpolate(closer, round(size * random.uniform(0.3, 0.7)), mode="area")
    densities = -interpolate(coarse, size, mode="bicubic").clamp(0.01, 1).log()
    stains = (np.eye(3) + 0.28 * random.randn(3, 3)) * random.uniform(0.6, 1.5)
    densities = torch.einsum("ij,njyx->niyx", images.new_tensor(stains), densities)
    background = densities.flatten(2).quantile(0.1, dim=2)[..., None, None]
    lamp = images.new_tensor(random.uniform(0.7, 0.95, (3, 1, 1)))
    return (lamp * (background - densities).exp()).clamp(0, 1)
