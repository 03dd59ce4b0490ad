"""What labels and masks say of which images are good, and how well the scores agree with them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from augwise.anomaly.scoring import Scored
from augwise.classifiers.metrics import Bounded, auroc, bootstrap_weights
from augwise.data.catalog import Catalog, UnreadableError
from augwise.data.imageset import ImageSet
from augwise.errors import InputError, listing
from augwise.progress import Progress
from augwise.sources import Data
from augwise.sources.masks import read_mask

# What people call the class without faults, less its spaces and dashes.
_GOOD_NAMES = re.compile(r"good|ok(ay)?|normal|pass(ed)?|healthy|(no|non|not)(defect|fault)\w*|(defect|fault)free")
# With fewer labelled good images among unlabelled ones, the whole folder teaches more.
_ENOUGH_LABELLED = 16
# A point is on a mask if it is within this many patches of it.
_PATCHES_OF_REACH = 1.5


class Check(BaseModel):
    """How the scores agree with the labels or the masks, on images that were not learnt from as good ones.

    Attributes
    ----------
    auroc : Bounded, optional
        The chance that a faulty image scores above a good one: its `value`, from `low` to `high`.
    faulty, caught : int
        The faulty images, and how many of them are flagged.
    good, false_alarms : int
        The good images, and how many of them are flagged.
    masks, pointed : int
        The faulty images with a mask, and in how many the hottest point is on it or within one and a half patches.
    """

    auroc: Bounded | None
    faulty: int
    caught: int
    good: int
    false_alarms: int
    masks: int
    pointed: int


@dataclass(frozen=True)
class GoodImages:
    """What a detector is to learn from."""

    catalog: Catalog
    within_data: bool  # they are some of the images to score
    mixed: bool = False  # most of them are good, and nobody has said which
    named: str | None = None  # their class, if the user has named it


def good_images(
    catalog: Catalog, good: Data | None, open_data: Callable[[Data], Catalog], progress: Progress
) -> GoodImages:
    """`catalog` is of the images to score, and `good` is the user's option."""
    is_path = isinstance(good, str | os.PathLike)
    if isinstance(good, str) and not Path(good).expanduser().exists() and good in _classes(catalog):
        return GoodImages(_only(catalog, _labelled_good(catalog, good), progress), within_data=True, named=good)
    if good is not None:
        other = open_data(good)
        if other.held_out:  # nothing is scored on these, so none need be held out
            other = replace(other, splits=["train"] * len(other.ids), held_out=False)
        if rows := _labelled_good(other):
            other = _only(other, rows, progress)
        elif len(classes := _classes(other)) > 1:
            progress.notice(
                "all-taken-as-good", f"All the classes of {other.name} are taken to be good: {listing(classes)}."
            )
        return GoodImages(other, within_data=False, named=Path(str(good)).name if is_path else None)

    rows = _labelled_good(catalog)
    all_labelled = all(next(iter(catalog.columns.values()), [None]))
    if len(rows) >= _ENOUGH_LABELLED or (rows and all_labelled):
        return GoodImages(_only(catalog, rows, progress), within_data=True)
    progress.notice(
        "most-taken-as-good",
        f"Nothing says which images of {catalog.name} are good, so most are taken to be. If you know, give --good "
        "their folder or their class: the threshold is then more exact.",
    )
    return GoodImages(catalog, within_data=True, mixed=True)


def _only(catalog: Catalog, rows: list[int], progress: Progress) -> Catalog:
    if not rows:
        raise InputError(f"The good images of {catalog.name} are all in its test split. Give --good some others.")
    if len(rows) < len(catalog.ids):
        progress.say(f"{len(rows):,} images of {catalog.name} are labelled as good, and not kept for testing.")
    return catalog.subset(rows, labelled=True)


def _classes(catalog: Catalog) -> list[str]:
    if catalog.findings is not None:
        return sorted({name for findings in catalog.findings for name in findings or ()})
    return sorted(set(filter(None, next(iter(catalog.columns.values()), []))))


def _good_classes(classes: Sequence[str], named: str | None = None) -> set[str]:
    if named in classes:
        return {str(named)}
    return {name for name in classes if _GOOD_NAMES.fullmatch(re.sub(r"[\W_]", "", name.casefold()))}


def _labelled_good(catalog: Catalog, named: str | None = None) -> list[int]:
    """The images whose labels call them good, or give them no finding, outside of the test split."""
    good = _good_classes(_classes(catalog), named)
    if catalog.findings is not None:
        is_good = [findings is not None and set(findings) <= good for findings in catalog.findings]
    else:
        is_good = [label in good for label in next(iter(catalog.columns.values()), [])]
    return [index for index, yes in enumerate(is_good) if yes and catalog.splits[index] != "test"]


def check_scores(
    scored: Scored, seen_as_good: np.ndarray, named: str | None, masks: dict[int, list[Path]], progress: Progress
) -> Check | None:
    """None if nothing says which images are faulty. A test split of the user's is all that counts, if there is one."""
    images = scored.images
    hits = _hits(scored, masks, progress)
    faulty, known = _faulty_by_labels(images, named)
    if not known.any() and hits:
        faulty = np.isin(np.arange(len(images)), list(hits))
        known = np.ones(len(images), bool)
    known &= ~seen_as_good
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
    return Check(
        auroc=area,
        faulty=int(truth.sum()),
        caught=int(scored.flagged[rows][truth].sum()),
        good=int((~truth).sum()),
        false_alarms=int(scored.flagged[rows][~truth].sum()),
        masks=len(pointed),
        pointed=sum(pointed),
    )


def _faulty_by_labels(images: ImageSet, named: str | None) -> tuple[np.ndarray, np.ndarray]:
    """[image] bool, twice: it is faulty; that is known."""
    if images.findings is not None:
        good = _good_classes(images.findings.classes, named)
        faults = [name not in good for name in images.findings.classes]
        return images.findings.present[:, faults].sum(axis=1) > 0, images.findings.known.copy()
    labels = images.target
    if labels is None or not (good := _good_classes(labels.classes, named)):
        return np.zeros(len(images), bool), np.zeros(len(images), bool)
    return ~np.isin(labels.codes, [labels.classes.index(name) for name in good]), labels.codes >= 0


def _hits(scored: Scored, masks: dict[int, list[Path]], progress: Progress) -> dict[int, bool]:
    """For each image whose mask marks something: whether the hottest point is on it, or beside it."""
    hits = {}
    unreadable = []
    grid = np.array(scored.maps.shape[1:])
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
