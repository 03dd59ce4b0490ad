"""Random numbers that are a pure function of where they are used."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

_COUNT_BITS = 8
_VIEW_BITS = 16


def hashed_uniform(key: str, counters: np.ndarray) -> np.ndarray:
    """Uniform numbers in [0, 1): the outputs of SplitMix64, seeded by `key`, at these positions."""
    start = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
    state = counters.astype(np.uint64, copy=False) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)).view(np.int64) * 2.0**-53


def shuffled(indices: np.ndarray, key: str) -> np.ndarray:
    """An order that depends on `key` and the length alone. Its start is a random sample."""
    return indices[hashed_uniform(key, np.arange(len(indices))).argsort(kind="stable")]


@dataclass(frozen=True)
class Draw:
    """The randomness of one step.

    A number depends on (seed, step, position in the global batch, view, op) alone. So a resumed run
    redraws it, a process can draw just its share of a batch, and adding an op or a view changes no other.
    """

    seed: int
    step: int
    shapes: np.ndarray  # [image, (height, width)]
    first_position: int = 0

    def uniform(self, op: str, views: int, count: int) -> np.ndarray:
        """[count, image, view]"""
        positions = self.first_position + np.arange(len(self.shapes), dtype=np.uint64)
        slots = (positions[:, None] << _VIEW_BITS | np.arange(views, dtype=np.uint64)) << _COUNT_BITS
        counters = slots | np.arange(count, dtype=np.uint64)[:, None, None]
        return hashed_uniform(f"{self.seed}/{self.step}/{op}", counters)
