"""The concentration theory's view of a policy, in pixel space. It is shown beside the score, and decides nothing."""

from __future__ import annotations

import numpy as np
import torch

from augwise import theory
from augwise.advice.proxy import VIEWS, ProxyModel
from augwise.advice.scoring import Column
from augwise.data.imageset import Labels
from augwise.evaluation.sampling import choose_sample
from augwise.theory.parts import typical_distance
from augwise.views.policy import Policy
from augwise.views.render import render, render_clean

_IMAGES = 300  # every pair of them is compared
_LARGEST_SIZE = 32  # distances between pixels mean less in larger images


class Geometry:
    def __init__(self, proxy: ProxyModel, column: Column) -> None:
        rows = choose_sample(np.arange(len(column.rows)), Labels((), column.codes), _IMAGES)
        self._proxy, self._pixels = proxy, proxy.pixels.select(column.rows[rows])
        self._codes, self._size = torch.from_numpy(column.codes[rows]), min(proxy.size, _LARGEST_SIZE)
        self._clean = render_clean(self._pixels, self._size)[:, None]
        self._within = (self._codes[:, None] == self._codes).triu_(1)
        self._delta = typical_distance(theory.augmented_distance(self._clean), self._codes)

    def measure(self, policy: Policy) -> dict[str, float]:
        plan = self._proxy.plan(self._pixels, policy, VIEWS).shrunk(self._proxy.size, self._size)
        distances = theory.augmented_distance(torch.cat([self._clean, render(self._pixels, plan, self._size)], dim=1))
        between, within = distances[self._codes[:, None] != self._codes].mean(), distances[self._within].mean()
        return {
            "sigma": theory.concentration(distances, self._codes, self._delta),
            "class_distance": float(between / within) if within > 0 else 1.0,
        }
