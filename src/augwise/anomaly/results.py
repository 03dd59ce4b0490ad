"""What `anomalies` finds, and how well that agrees with labels and masks."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from augwise.anomaly.detector import Detector
from augwise.anomaly.fitting import good_classes
from augwise.anomaly.scoring import Scored
from augwise.anomaly.threshold import FalseAlarms
from augwise.classifiers.metrics import Bounded, auroc, bootstrap_weights
from augwise.data.catalog import UnreadableError
from augwise.data.imageset import ImageSet
from augwise.drift.results import Drift
from augwise.errors import listing
from augwise.progress import Progress
from augwise.sources.masks import read_mask

# A point is on a mask if it is within this many patches of it.
_PATCHES_OF_REACH = 1.5


class Check(BaseModel):
    """How the scores agree with the labels or the masks, on images that were not learnt from as good or marked.

    Attributes
    ----------
    auroc : Bounded, optional
        The chance that a faulty image scores above a good one: its `value`, from `low` to `high`.
    faulty, caught : int
        The faulty images, and how many of them are flagged.
    missed : list of str
        The paths of the other faulty images, from the highest score down.
    good, false_alarms : int
        The good images, and how many of them are flagged.
    masks, pointed : int
        The faulty images with a mask, and in how many the hottest point is on it or within one and a half patches.
    """

    auroc: Bounded | None
    faulty: int
    caught: int
    missed: list[str]
    good: int
    false_alarms: int
    masks: int
    pointed: int


class Anomalies(BaseModel):
    images: int
    flagged: int
    skipped: int  # files that have a row and no score
    threshold: float
    false_alarms: float  # in nine fits of ten, the threshold flags no more than this share of good images
    expected_false_alarms: FalseAlarms | None = None  # None if the threshold is no such bound
    good_images: int  # that were learnt from
    presumed_good: bool  # they were the least unusual of a mixed folder
    marked_images: int = 0  # whose marks were learnt from
    check: Check | None = None
    drift: Drift | None = None

    @classmethod
    def of(cls, scored: Scored, detector: Detector, check: Check | None, drift: Drift | None) -> Anomalies:
        return cls(
            images=len(scored.images),
            flagged=int(scored.flagged.sum()),
            skipped=len(scored.images.skipped),
            threshold=detector.threshold,
            false_alarms=detector.info.false_alarms,
            expected_false_alarms=detector.info.expected_false_alarms,
            good_images=detector.info.good_images,
            presumed_good=detector.info.presumed_good,
            marked_images=detector.info.marked_images,
            check=check,
            drift=drift,
        )


def check_scores(
    scored: Scored, learnt: np.ndarray, named: str | None, masks: dict[int, list[Path]], progress: Progress
) -> Check | None:
    """None if nothing says which images are faulty. A test split of the user's is all that counts, if there is one."""
    images = scored.images
    hits = _hits(scored, masks, progress)
    faulty, known = _faulty_by_labels(images, named)
    if not known.any() and hits:
        faulty = np.isin(np.arange(len(images)), list(hits))
        known = np.ones(len(images), bool)
    known &= ~learnt
    if not images.held_out and len(images.indices("test")):
        known &= np.isin(np.arange(len(images)), images.indices("test"))
    rows = np.flatnonzero(known)
    if not len(rows):
        return None

    truth = faulty[rows]
    area = None
    if truth.any() and not truth.all():
        groups = images.group_ids_of(rows)
        weights = bootstrap_weights(rows if groups is None else groups)
        area = Bounded.of(auroc(scored.scores[rows, None], truth[:, None], weights))
    pointed = [hits[index] for index in rows[truth].tolist() if index in hits]
    missed = rows[truth & ~scored.flagged[rows]]
    return Check(
        auroc=area,
        faulty=int(truth.sum()),
        caught=int(scored.flagged[rows][truth].sum()),
        missed=[images.ids[index] for index in missed[np.argsort(-scored.scores[missed])]],
        good=int((~truth).sum()),
        false_alarms=int(scored.flagged[rows][~truth].sum()),
        masks=len(pointed),
        pointed=sum(pointed),
    )


def _faulty_by_labels(images: ImageSet, named: str | None) -> tuple[np.ndarray, np.ndarray]:
    """[image] bool, twice: it is faulty; that is known."""
    if images.findings is not None:
        good = good_classes(images.findings.classes, named)
        faults = [name not in good for name in images.findings.classes]
        return images.findings.present[:, faults].sum(axis=1) > 0, images.findings.known.copy()
    labels = images.target
    if labels is None or not (good := good_classes(labels.classes, named)):
        return np.zeros(len(images), bool), np.zeros(len(images), bool)
    return ~np.isin(labels.codes, [labels.classes.index(name) for name in good]), labels.codes >= 0


def _hits(scored: Scored, masks: dict[int, list[Path]], progress: Progress) -> dict[int, bool]:
    """For each image whose mask marks something: whether the hottest point is on it, or beside it."""
    hits: dict[int, bool] = {}
    unreadable = []
    grid = np.array(scored.measures.maps.shape[1:])
    for index, paths in masks.items():
        point = scored.points[index, ::-1] / scored.images.native_shapes[index]
        for path in paths:
            try:
                mask = read_mask(path)
            except UnreadableError:
                unreadable.append(path)
                continue
            if mask.any():
                offsets = ((np.argwhere(mask) + 0.5) / mask.shape - point) * grid
                hits[index] = hits.get(index, False) or bool(np.hypot(*offsets.T).min() <= _PATCHES_OF_REACH)
    if unreadable:
        progress.notice(
            "unreadable-masks", f"Left out {len(unreadable):,} masks that cannot be read: {listing(unreadable, 3)}."
        )
    return hits
