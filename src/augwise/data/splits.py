"""Which images a probe is fitted on, tuned on and scored on."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from augwise.data.imageset import ImageSet, Labels

_HELD_OUT_SHARE = 0.2


def hold_out(ids: Sequence[str], labels: Labels, candidates: np.ndarray, purpose: str) -> np.ndarray:
    """A fifth of each class, picked by a hash of the ids, so that every command picks the same images."""
    held: list[int] = []
    codes = labels.codes[candidates]
    for code in range(len(labels.classes)):
        members = candidates[codes == code].tolist()
        members.sort(key=lambda i: hashlib.sha256(f"{purpose}/{ids[i]}".encode()).digest())
        if len(members) > 1:
            held += members[: max(1, round(_HELD_OUT_SHARE * len(members)))]
    return np.array(sorted(held), np.int64)


def hold_out_if_needed(ids: Sequence[str], splits: np.ndarray, target: Labels | None) -> bool:
    """Mark a test split in `splits`, if there are classes to tell apart and nothing to score them on."""
    if target is None or len(target.classes) < 2:
        return False
    if len(target.among(np.flatnonzero(np.isin(splits, ("val", "test"))))):
        return False
    held = hold_out(ids, target, np.flatnonzero(splits == "train"), "test")
    splits[held] = "test"
    return len(held) > 0


@dataclass(frozen=True)
class ProbeSplit:
    """Indices of labelled images. A choice is fitted on `tune_fit` and judged on `tune`, never on `test`."""

    fit: np.ndarray
    test: np.ndarray
    tune_fit: np.ndarray
    tune: np.ndarray


def probe_split(images: ImageSet, labels: Labels) -> ProbeSplit | None:
    """None if there is nothing to classify: no labelled test images, or one class to fit."""
    fit, val, test = (labels.among(images.indices(split)) for split in ("train", "val", "test"))
    if not len(test):
        test, val = val, val[:0]
    if not len(test) or len(np.unique(labels.codes[fit])) < 2:
        return None
    if len(val):
        return ProbeSplit(fit, test, fit, val)
    tune = hold_out(images.ids, labels, fit, "tune")
    return ProbeSplit(fit, test, np.setdiff1d(fit, tune), tune)
