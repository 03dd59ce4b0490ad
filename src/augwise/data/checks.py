"""What a user should know about a data set before trusting a score on it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from augwise.data.imageset import ImageSet
from augwise.data.scale import Numbers
from augwise.data.splits import FEW_LABELS, probe_split
from augwise.errors import listing
from augwise.progress import Notice


def concerns(images: ImageSet) -> Iterator[Notice]:
    labels = images.target
    if labels is None or isinstance(labels, Numbers):
        return
    split = probe_split(images, labels)
    if split is None:
        needs = "two classes in training, and labelled images to score"
        yield Notice("no-accuracy", f"No accuracy can be measured: that needs {needs}.")
        return
    if images.findings is not None:
        counts = images.findings.present.sum(axis=0)
        rare = [name for name, count in zip(images.findings.classes, counts, strict=True) if count < 2]
        if rare:
            yield Notice("rare-classes", f"Findings with a single image: {listing(rare)}.")
        return
    counts = np.bincount(labels.codes[split.fit], minlength=len(labels.classes))
    tested = np.bincount(labels.codes[split.test], minlength=len(labels.classes)) > 0
    if split.held_out and len(split.fit) + len(split.test) < FEW_LABELS:  # cross-validation uses every label
        counts = counts + np.bincount(labels.codes[split.test], minlength=len(counts))
        tested = np.ones_like(tested)
    for chosen, sentence in (
        ((counts == 0) & split.held_out, "Classes without a training image, which no probe can get right"),
        (counts == 1, "Classes with a single training image"),
        (~tested, "Classes without an image to score"),
    ):
        if chosen.any():
            names = listing(labels.classes[code] for code in np.flatnonzero(chosen))
            yield Notice("rare-classes", f"{sentence}: {names}.")
