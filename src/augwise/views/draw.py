"""Random numbers that are a pure function of where they are used."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

_COUNT_BITS = 8
_VIEW_BITS = 16
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def hashed_uniform(key: str, counters: np.ndarray) -> np.ndarray:
    """Uniform numbers in [0, 1): the outputs of SplitMix64, seeded by `key`, at these positions."""
    return _output(counters.astype(np.uint64, copy=False) * _INCREMENT + _start(key))


def uniform_after(states: np.ndarray, numbers: range) -> np.ndarray:
    """[number, ...]: these numbers of each of the streams that begin at `states` [...]."""
    return _output(np.add.outer(np.array(numbers, np.uint64) * _INCREMENT, states))


def _start(key: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little"))


def _output(states: np.ndarray) -> np.ndarray:
    """It changes the `states`."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        states ^= states >> np.uint64(shift)
        states *= np.uint64(multiplier)
    states ^= states >> np.uint64(31)
    states >>= np.uint64(11)
    return states.view(np.int64) * 2.0**-53


def shuffled(indices: np.ndarray, key: str) -> np.ndarray:
    """An order that depends on `key` and the length alone. Its start is a random sample."""
    return indices[hashed_uniform(key, np.arange(len(indices))).argsort(kind="stable")]


@dataclass(frozen=True)
class Draw:
    """The randomness of one step, or of several `steps` in a row, whose batches follow each other in `shapes`.

    A number depends on (seed, step, position in the global batch, view, op) alone. So a resumed run
    redraws it, a process can draw just its share of a batch, and adding an op or a view changes no other.
    """

    seed: int
    step: int
    shapes: np.ndarray  # [image, (height, width)]
    first_position: int = 0
    steps: int = 1

    def states(self, op: str, views: int) -> np.ndarray:
        """[image, view]: where the op's stream of numbers begins."""
        positions = self.first_position + np.arange(len(self.shapes) // self.steps, dtype=np.uint64)
        slots = (positions[:, None] << _VIEW_BITS | np.arange(views, dtype=np.uint64)) << _COUNT_BITS
        starts = np.array([_start(f"{self.seed}/{self.step + later}/{op}") for later in range(self.steps)])
        return np.add.outer(starts, slots * _INCREMENT).reshape(-1, views)
