"""What can be said without labels: which ops do nothing to these images, and what each of the others would erase."""

from __future__ import annotations

import numpy as np

from augwise.advice.proxy import ProxyModel
from augwise.advice.results import Erasure
from augwise.data.imageset import evenly_spaced
from augwise.theory.measures import movement
from augwise.views.policy import single_ops
from augwise.views.properties import properties
from augwise.views.render import render, render_clean

_IMAGES = 500  # enough for the variance of a property
_ROUNDING = 1e-9  # a change below this is none


def erasures(proxy: ProxyModel) -> dict[str, Erasure]:
    pixels = proxy.pixels.select(evenly_spaced(np.arange(len(proxy.pixels)), _IMAGES))
    clean, found = render_clean(pixels, proxy.size), {}
    before = properties(clean)
    for op, policy in single_ops(pixels.channels).items():
        views = render(pixels, proxy.plan(pixels, policy, 1), proxy.size)[:, 0]
        found[op] = Erasure(
            movement=movement(clean.flatten(1), views.flatten(1), _ROUNDING),
            erases={
                name: min(1.0, movement(before[name], after, _ROUNDING) ** 2)
                for name, after in properties(views).items()
            },
        )
    return found
