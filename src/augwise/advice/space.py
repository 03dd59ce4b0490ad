"""The policies that the advisor searches."""

from __future__ import annotations

import numpy as np

from augwise.views.draw import hashed_uniform
from augwise.views.ops import OPS
from augwise.views.policy import Policy

# Each op's settings, from mild to strong. An op that is not listed, such as a user's, has its defaults alone.
_LEVELS = {
    "crop": ("scale=0.6", "scale=0.4", "scale=0.2", "scale=0.08"),
    "tilt": ("degrees=15", "degrees=180"),
    "jitter": ("strength=0.125", "strength=0.25", "strength=0.5", "strength=1"),
}
# How often a random policy has the op.
_PREVALENCE, _RARE = {"crop": 1.0, "flip": 0.5, "jitter": 0.7, "gray": 0.4, "blur": 0.4}, 0.2


def levels(op: str) -> list[str]:
    return [f"{op}({setting})" for setting in _LEVELS.get(op, ("",))]


def random_policy(seed: int) -> Policy:
    terms = []
    for op in OPS:
        presence, level = hashed_uniform(f"policy/{seed}/{op}", np.arange(2))
        if presence < _PREVALENCE.get(op, _RARE):
            terms.append(levels(op)[int(level * len(levels(op)))])
    return Policy.parse("+".join(terms))
