"""What is known of how well a classifier answers. Every figure about it follows from this, under any thresholds.

It is stored with the classifier, so it holds logits and labels, and no image's embedding or name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from augwise.classifiers.link import Link
from augwise.classifiers.targets import Target, Task, stored_target
from augwise.classifiers.training_set import Views
from augwise.data.imageset import evenly_spaced
from augwise.labels.chosen_by import COVERAGE, GRID, RANDOM, RARE, UNCERTAIN, USER

UNRECORDED = ""
SUGGESTED = (COVERAGE, UNCERTAIN, RARE)
_WAYS = np.array([UNRECORDED, RANDOM, *SUGGESTED, GRID, USER])
_MOST_STORED = 200_000  # logits of the labelled images, and as many of the unlabelled ones
_FEWEST_STORED = 500  # images, however many classes there are


class EvidenceInfo(BaseModel):
    task: Task
    link: Link | None = None  # of a number or a grade
    classes: list[str]
    labels: list[int]  # of each class, those that were not cross-validated included
    folds: int
    temperature: float = 1  # the logits were divided by it after they had been calibrated
    unsettled: float = 0  # the share of the answers that would differ with half of the labels
    allowance: tuple[float, float, float] = (0, 0, 0)  # added to the accuracy and the ends of its interval
    changes: list[str] = []  # that the views show
    learnt: list[str] = []  # those that the classifier learnt to ignore
    # After an update.
    unchecked: list[str] = []  # classes that have no label at this site
    added: list[str] = []  # classes whose share of the images is not known
    carried_over: bool = False  # some of the logits are those of stand-ins for the old images


@dataclass(frozen=True)
class Evidence:
    info: EvidenceInfo
    logits: Tensor  # [image, repeat, class]: of labelled images, by classifiers that saw nothing of their group
    truth: Tensor
    chosen_by: np.ndarray  # [image]
    groups: np.ndarray | None  # [image]
    pool: Tensor  # [image, class]: the logits of some unlabelled images, if there are any
    views: Views | None = None  # their `features` are logits [view, repeat, class]
    sites: np.ndarray | None = None  # [image]: its site's number, or -1
    site_logits: Tensor | None = None  # [image, class], by a classifier of the other sites' labels

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def target(self) -> Target:
        return stored_target(self.info.task, self.info.link)

    @property
    def classes(self) -> list[str]:
        return self.info.classes

    @cached_property
    def marks(self) -> Tensor:
        """Booleans [image, class]"""
        return self.target.members(self.truth, len(self.classes))

    @cached_property
    def random(self) -> np.ndarray:
        """[image]: it was drawn at random, or is taken to have been."""
        return np.isin(self.chosen_by, (RANDOM, UNRECORDED))

    @cached_property
    def sample(self) -> Tensor:
        """The logits [image, class] of a fair sample: the pool and the random labels, or without a pool all labels."""
        return torch.cat([self.pool, self.logits[self.random | (len(self.pool) == 0), 0]])

    def noting(self, **facts: object) -> Evidence:
        return replace(self, info=self.info.model_copy(update=facts))

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Evidence:
        """With this `change` made to every logit."""
        return replace(
            self,
            logits=change(self.logits),
            pool=change(self.pool),
            views=None if self.views is None else replace(self.views, features=change(self.views.features)),
            site_logits=None if self.site_logits is None else change(self.site_logits),
        )

    def stored(self) -> tuple[EvidenceInfo, dict[str, Tensor]]:
        """Of bounded size. Where labels and classes are very many, later figures therefore rest on a sample."""
        most = max(_FEWEST_STORED, _MOST_STORED // len(self.classes))
        rows = evenly_spaced(np.arange(len(self)), most)
        by_image = {
            "logits": self.logits,
            "truth": self.truth,
            "chosen_by": (self.chosen_by[:, None] == _WAYS).argmax(axis=1),
            "groups": self.groups,
            "sites": self.sites,
            "site_logits": self.site_logits,
        }
        parts = {name: each[rows] for name, each in by_image.items() if each is not None}
        parts["pool"] = self.pool[evenly_spaced(np.arange(len(self.pool)), most)]
        if self.views is not None:
            views = self.views.of_rows(rows)
            changes = (views.changes[:, None] == np.array(self.info.changes)).argmax(axis=1)
            parts |= {"view_logits": views.features, "view_rows": views.rows, "view_changes": changes}
        return self.info, {f"evidence.{name}": torch.as_tensor(each).contiguous() for name, each in parts.items()}

    @classmethod
    def restored(cls, info: EvidenceInfo, tensors: dict[str, Tensor]) -> Evidence:
        parts = {name.removeprefix("evidence."): each for name, each in tensors.items()}
        groups, sites = (parts[name].numpy() if name in parts else None for name in ("groups", "sites"))
        views = None
        if "view_logits" in parts:
            changes = np.array(info.changes)[parts["view_changes"].numpy()]
            views = Views(parts["view_logits"], parts["view_rows"].numpy(), changes)
        chosen_by = _WAYS[parts["chosen_by"].numpy()]
        logits, truth, pool = parts["logits"], parts["truth"], parts["pool"]
        return cls(info, logits, truth, chosen_by, groups, pool, views, sites, parts.get("site_logits"))


def known_ways(chosen_by: np.ndarray) -> np.ndarray:
    """Any other word means the user's own choice, and must not be stored."""
    return np.where(np.isin(chosen_by, _WAYS), chosen_by, USER).astype(str)
