"""Which images a probe is fitted on, tuned on and scored on. A group always stays on one side."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, ImageSet, Labels
from augwise.errors import listing
from augwise.progress import Notice

_HELD_OUT_SHARE = 0.2
# More held-out images than this would narrow an interval little, and make kNN quadratic in the data.
_MOST_HELD_OUT = 10_000
# Below this many, scores are cross-validated.
FEW_LABELS = 3000
_SIDES = ("train", "val", "test")


def folds(codes: np.ndarray, group_ids: np.ndarray | None, count: int, seed: int = 0) -> np.ndarray:
    """[image]: one of `count` folds, each with about the same share of every class and with whole groups."""
    random = np.random.RandomState(seed)  # a frozen generator
    if group_ids is None:
        return np.lexsort((random.permutation(len(codes)), codes)).argsort() % count
    group_ids = np.unique(group_ids, return_inverse=True)[1]
    codes = np.unique(codes, return_inverse=True)[1]
    sizes = np.bincount(group_ids)
    totals = np.bincount(codes)
    members = np.split(group_ids.argsort(kind="stable"), sizes.cumsum()[:-1])
    held = np.zeros((count, len(totals)))  # [fold, class]: how much it has so far, with rare classes weighing more
    chosen = np.zeros(len(sizes), np.int64)  # [group]: its fold
    # Large groups go first, to where their classes are scarcest. The jostling makes repeats differ.
    for unit in np.argsort(-sizes * random.uniform(0.5, 1, len(sizes))):
        own = codes[members[unit]]
        chosen[unit] = np.lexsort((held.sum(axis=1), held[:, own].sum(axis=1).round(9)))[0]
        np.add.at(held[chosen[unit]], own, 1 / totals[own] ** 2)
    return chosen[group_ids]


def hold_out(
    ids: Sequence[str], labels: Labels, group_ids: np.ndarray | None, candidates: np.ndarray, purpose: str
) -> np.ndarray:
    """A fifth of each class of the labelled `candidates`. It depends on the data alone, so every command agrees."""
    candidates = labels.among(candidates)
    codes = labels.codes[candidates]
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / max(1, len(candidates)))
    if group_ids is not None and len(candidates):
        count = min(round(1 / share), len(np.unique(group_ids[candidates])))
        return candidates[folds(codes, group_ids[candidates], count) == count - 1] if count > 1 else candidates[:0]
    held: list[int] = []
    for code in range(len(labels.classes)):
        members = candidates[codes == code].tolist()
        members.sort(key=lambda i: hashlib.sha256(f"{purpose}/{ids[i]}".encode()).digest())
        if len(members) > 1:
            held += members[: max(1, round(share * len(members)))]
    return np.array(sorted(held), np.int64)


def with_final_splits(catalog: Catalog) -> Catalog:
    """With whole groups in each split, and a test split if there are classes and nothing to score them on."""
    splits = np.array(catalog.splits, dtype=object)
    target = catalog.target()
    group_ids = catalog.group_ids()
    labelled = splits != "unlabeled" if target is None else target.codes != NO_LABEL
    splits[labelled & (splits == "unlabeled")] = "train"  # it has since been given a label
    notices = [] if group_ids is None else _reunite_groups(splits, group_ids, labelled)

    scored = np.flatnonzero((splits == "val") | (splits == "test"))
    held = np.zeros(0, np.int64)
    if target is not None and len(target.among(scored)):
        notices += _unlearnt_notices(catalog, target, splits)
    elif target is not None and len(target.classes) > 1:
        holdout = catalog.choices.holdout
        # Balancing the classes would choose other groups after each new label, so it waits until all are there.
        if holdout == "fixed" or (holdout is None and group_ids is not None and not labelled.all()):
            held = _fixed_hold_out(catalog, labelled)
        else:
            held = hold_out(catalog.ids, target, group_ids, np.flatnonzero(splits == "train"), "test")
        splits[held if group_ids is None else np.isin(group_ids, group_ids[held])] = "test"
    return replace(catalog, splits=splits.tolist(), held_out=len(held) > 0).with_notices(*notices)


def _unlearnt_notices(catalog: Catalog, target: Labels, splits: np.ndarray) -> list[Notice]:
    """Of classes that the user's own splits have for scoring alone."""
    learnt = set(target.codes[splits == "train"].tolist()) - {NO_LABEL}
    unlearnt = [name for code, name in enumerate(target.classes) if code not in learnt]
    if catalog.findings is not None or catalog.scale or not (learnt and unlearnt):
        return []
    if len(learnt) > 1:
        text = f"Classes without a training image, which no classifier can get right: {listing(unlearnt)}."
        return [Notice("unlearnt-classes", text)]
    data = Path(catalog.name)
    product = catalog.columns.get("product", [None])[0]
    if product and (data / product).is_dir():  # each needs a detector of its own
        data /= product
    command = f"augwise anomalies MODEL {shlex.quote(str(data))} --out scores.csv"
    text = (
        f"All the training images are '{target.classes[learnt.pop()]}', and {listing(unlearnt)} are only in the images "
        f"kept for scoring. To find defects from good images alone, run: {command}"
    )
    return [Notice("good-images-only", text)]


def _fixed_hold_out(catalog: Catalog, labelled: np.ndarray) -> np.ndarray:
    """The images of about a fifth of the groups. A group's name alone decides, so no label can move it."""
    groups = catalog.groups or [None] * len(catalog.ids)
    names = [
        group or (path if known else None) for group, path, known in zip(groups, catalog.ids, labelled, strict=True)
    ]
    draw_of = {name: _draw(name) for name in set(names) if name}
    draws = np.array([draw_of[name] if name else np.inf for name in names])
    # Of a handful of groups, one is held out at least, and never all.
    ranked = np.unique(draws[np.isfinite(draws)])
    if len(ranked) < 2:
        return np.zeros(0, np.int64)
    return np.flatnonzero(draws <= np.clip(_HELD_OUT_SHARE, ranked[0], ranked[-2]))


def _draw(name: str) -> float:
    """A number from 0 to 1 that depends on the name alone."""
    return int.from_bytes(hashlib.sha256(f"test/{name}".encode()).digest()[:6]) / 2**48


def _reunite_groups(splits: np.ndarray, group_ids: np.ndarray, labelled: np.ndarray) -> list[Notice]:
    """Move each divided group, in place, to the side that has most of its labelled images."""
    sides = 1 * (splits == "val") + 2 * (splits == "test")
    counts = np.zeros((group_ids.max() + 1, len(_SIDES)))
    np.add.at(counts, (group_ids, sides), np.where(labelled, 1, 1e-9))  # unlabelled images only break ties
    divided = (counts >= 1).sum(axis=1) > 1
    start = f"{int(divided.sum()):,} of the groups have images in more than one split, which would inflate the scores"
    scored_groups = group_ids[labelled & (sides > 0)]
    leak_from_training = (counts[divided, 0] >= 1).any()
    if leak_from_training and divided[scored_groups].mean() > 0.5:
        splits[sides > 0] = "train"
        return [Notice("splits-set-aside", f"{start}. So your splits are set aside, and whole groups are held out.")]
    homes = counts.argmax(axis=1)[group_ids]
    splits[homes != sides] = np.array(_SIDES, dtype=object)[homes[homes != sides]]
    moved = Notice("groups-reunited", f"{start}. Each is moved to the split that has most of it.")
    return [moved] if divided.any() else []


@dataclass(frozen=True)
class ProbeSplit:
    """Indices of labelled images. A choice is fitted on `tune_fit` and judged on `tune`, never on `test`."""

    fit: np.ndarray
    test: np.ndarray
    tune_fit: np.ndarray
    tune: np.ndarray
    held_out: bool = False  # augwise chose `test`, not the user


def probe_split(images: ImageSet, labels: Labels) -> ProbeSplit | None:
    """None if there is nothing to classify: no labelled test images, or one class to fit."""
    fit, val, test = (labels.among(images.indices(split)) for split in ("train", "val", "test"))
    if not len(test):
        test = val
        val = val[:0]
    regrouped = images.held_out and images.groups is not None and labels is images.target
    if regrouped and not (len(test) and len(np.unique(labels.codes[fit])) > 1):
        # The first few labels may all lie on one side of a hold-out that does not look at them.
        everything = np.union1d(fit, test)
        test = hold_out(images.ids, labels, images.group_ids, everything, "test")
        fit = np.setdiff1d(everything, test)
    if not len(test) or len(np.unique(labels.codes[fit])) < 2:
        return None
    if len(val):
        return ProbeSplit(fit, test, fit, val)
    tune = hold_out(images.ids, labels, images.group_ids, fit, "tune")
    return ProbeSplit(fit, test, np.setdiff1d(fit, tune), tune, images.held_out)
