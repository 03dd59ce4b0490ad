"""The labels choose the student's views: of each kind of change, the harshest under which the classes stay apart.

Richer views draw a class together, until they reach into another (Huang et al. 2023). That happens early where the
class is a tint, a size, an orientation or a fine line (Xiao et al. 2021). A linear probe on the student's untrained
features shows it: it can no longer tell two classes apart on their views, although it can on the images.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

from augwise.adaptation.policy import MOST_ASYMMETRY
from augwise.adaptation.survey import asymmetry
from augwise.classifiers.regression import USUAL_PENALTY
from augwise.classifiers.targets import taking_turns
from augwise.embeddings.embedder import Embedder
from augwise.finetuning.lesson import Labelled, Lesson
from augwise.numerics import left_out_errors
from augwise.views.draw import shuffled
from augwise.views.ops import OPS
from augwise.views.policy import Policy, suited

Settings = dict[str, dict[str, float]]  # by op

# Each kind of change, from its harshest level to its mildest.
_KINDS: dict[str, dict[str, Settings]] = {
    "turns": {
        "all": {"flip": {}, "vflip": {}, "rotate": {"p": 0.75}},
        "mirrored": {"flip": {}},
    },
    "zoom": {
        "harsh": {"zoom": {"scale": 0.15, "max_scale": 1.45}},
        "medium": {"zoom": {"scale": 0.4, "max_scale": 1.25}},
        "mild": {"zoom": {"scale": 0.85, "max_scale": 1.15, "shift": 0.03}},
    },
    "colour": {
        "harsh": {
            "jitter": {"saturation": 0.8, "hue": 0.14},
            "gain": {"strength": 0.25},
            "gamma": {"per_channel": 0.3},
        },
        "medium": {
            "jitter": {"saturation": 0.4, "hue": 0.06},
            "gain": {"strength": 0.12},
            "gamma": {"per_channel": 0.15},
        },
        "mild": {"jitter": {"saturation": 0.1, "hue": 0.015}, "gain": {"strength": 0.03}},
    },
    "light": {
        "harsh": {"jitter": {"brightness": 0.3, "contrast": 0.55}, "gamma": {"strength": 0.4}},
        "medium": {"jitter": {"brightness": 0.15, "contrast": 0.25}, "gamma": {"strength": 0.2}},
        "mild": {"jitter": {"brightness": 0.04, "contrast": 0.08}},
    },
    "sharpness": {
        "harsh": {"blur": {"sigma": 2.5}, "noise": {"std": 0.04, "p": 0.2}},
        "medium": {"blur": {"sigma": 1.2, "p": 0.3}},
    },
}
# Two kinds share these ops, each of which then does only what they ask of it.
_AT_REST: Settings = {"jitter": {"strength": 0, "p": 0.9}, "gamma": {"strength": 0, "p": 0.8}}
NONE = "none"

_IMAGES_PER_CLASS = 24
_MOST_IMAGES = 256
_FEWEST_PER_CLASS = 5  # with fewer, a class's separation is luck
_LEAST_SEPARATION = 0.5  # of two classes on the unchanged images. Below it there is nothing to keep
# Of that separation. Where a class is a shift that the views also make, they reach the other class at this share.
_KEPT = 0.75


class Separation(NamedTuple):
    """Somers' D, which is 1 if the scores rank two classes perfectly and 0 at chance."""

    value: float
    error: float  # a bound on its standard error (Birnbaum and Klose 1957)

    @classmethod
    def of(cls, members: np.ndarray, scores: np.ndarray) -> Separation:
        signs = np.sign(scores[members, None] - scores[~members])
        return cls(float(signs.mean()), float(np.sqrt((1 - signs.mean() ** 2) / min(signs.shape))))


Separations = dict[tuple[str, ...], Separation]  # by the pair of classes, or the finding


class Trial(BaseModel):
    """The two classes that one level of a change brings closest, and their separation without it and with it."""

    level: str
    classes: list[str]  # or one finding
    clean: float
    changed: float
    keeps_apart: bool


class Choice(BaseModel):
    """For one kind of change."""

    level: str
    trials: list[Trial]  # from the harshest level down to the one that was taken
    excluded: str | None = None  # why harsher levels were not even tried


@dataclass(frozen=True)
class Probe:
    """Some of the lesson's images, about equally many of each class, and how well features separate them."""

    labelled: Labelled
    rows: np.ndarray
    answers: Tensor

    @classmethod
    def of(cls, labelled: Labelled, lesson: Lesson, seed: int) -> Probe:
        """Where classes are many it takes the largest ones, since a few images of each would show nothing."""
        strata = labelled.target.strata(lesson.answers)
        largest = np.bincount(strata).argsort(kind="stable")[-_MOST_IMAGES // _FEWEST_PER_CLASS // 3 :]
        places = shuffled(np.flatnonzero(np.isin(strata, largest)), f"{seed}/probe")
        count = np.clip(_IMAGES_PER_CLASS * len(np.unique(strata)), _MOST_IMAGES // 2, _MOST_IMAGES)
        places = np.sort(places[taking_turns(strata[places])[:count]])
        return cls(labelled, lesson.rows[places], lesson.answers[places])

    @cached_property
    def _aims(self) -> Tensor:
        target = self.labelled.target
        return target.aims(target.marks(self.answers, len(self.labelled.classes)))

    def separations(self, features: Tensor) -> Separations:
        """By a ridge regression that lacked each image's group."""
        unit = normalize((features - features.mean(dim=0)) / features.std(dim=0).clamp(min=1e-6))
        errors = left_out_errors(unit @ unit.T + 1, self._aims, USUAL_PENALTY, self.labelled.groups[self.rows])
        return {names: Separation.of(*pair) for names, *pair in self._contrasts(self._aims - errors)}

    def _contrasts(self, outputs: Tensor) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
        """The names, the truth and the scores."""
        classes, aims, scores = self.labelled.classes, self._aims.numpy(), outputs.numpy()
        above = aims > aims.mean(axis=0)
        judged = np.flatnonzero(np.minimum(above.sum(axis=0), (~above).sum(axis=0)) >= _FEWEST_PER_CLASS)
        if not self.labelled.target.exclusive:
            yield from (((classes[place],), above[:, place], scores[:, place]) for place in judged)
            return
        for first, second in combinations(judged, 2):
            own = above[:, first] | above[:, second]
            yield (classes[first], classes[second]), above[own, first], (scores[:, first] - scores[:, second])[own]


def closest(level: str, clean: Separations, changed: Separations, least_kept: float = _KEPT) -> Trial | None:
    """None if no classes are apart to begin with. The closest of many pairs is partly luck, so it gets its error."""
    kept = {names: sum(changed[names]) / own.value for names, own in clean.items() if own.value >= _LEAST_SEPARATION}
    if not kept:
        return None
    names = min(kept, key=lambda names: (kept[names] >= least_kept, changed[names].value / clean[names].value))
    values = {"clean": clean[names].value, "changed": changed[names].value}
    return Trial(level=level, classes=list(names), **values, keeps_apart=kept[names] >= least_kept)


def choose_policy(probe: Probe, embedder: Embedder, seed: int) -> tuple[Policy, dict[str, Choice]]:
    """`embedder` has the student's untrained features. Where they tell no classes apart, the views are mild."""
    channels = embedder.images.channels
    features = embedder.features_of(probe.rows)
    clean = probe.separations(features)
    choices, chosen = {}, []
    for kind, levels in _KINDS.items():
        if kind == "colour" and (channels == 1 or embedder.images.reading.channels == (1,)):
            continue
        choice = choices[kind] = Choice(level=NONE, trials=[])
        for level, settings in levels.items():
            if "vflip" in settings and _has_upright(embedder, probe.rows, features):
                choice.excluded = "the images have an upright"
                continue
            if kind == "zoom" and level != "mild" and probe.labelled.is_number:
                choice.excluded = "a zoom would change a count or an area"
                continue
            views = embedder.augmented(probe.rows, _policy([settings], channels), 1, seed)[:, 0]
            trial = closest(level, clean, probe.separations(views))
            choice.trials += [trial] if trial else []
            if trial.keeps_apart if trial else level == "mild":
                choice.level = level
                chosen.append(settings)
                break
    return _policy(chosen, channels), choices


def _has_upright(embedder: Embedder, rows: np.ndarray, features: Tensor) -> bool:
    some = slice(None, None, 3)
    turned = embedder.changed(rows[some], "rotate", lambda views: torch.rot90(views, dims=(2, 3)))
    return asymmetry(features[some], turned) > MOST_ASYMMETRY


def _policy(kinds: list[Settings], channels: int) -> Policy:
    merged: Settings = {}
    for settings in kinds:
        for op, own in settings.items():
            merged[op] = merged.get(op, _AT_REST.get(op, {})) | own
    return suited(Policy(tuple(OPS[op].model_validate(merged[op]) for op in OPS if op in merged)), channels)
