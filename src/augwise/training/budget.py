"""Turn minutes into steps, once, by timing a copy of the network."""

from __future__ import annotations

import copy
import statistics
import time
from itertools import count, islice, zip_longest

from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.training.recipe import Recipe
from augwise.training.replay import STEPS_TO_SETTLE
from augwise.training.trainer import Trainer

_TIMED_SHARE = 0.04  # of the run's time goes to timing it
_MOST_TIMED_SECONDS = 20.0  # by then the median is steady
# For the monitor and the checkpoints, which the timed steps leave out.
_OVERHEAD = 1.02
_ENDLESS = 10**9  # steps
_STEPS_IN_FLIGHT = 16  # an accelerator is timed over several, since the host runs ahead of it


def steps_within(
    seconds: float, encoder: Encoder, images: ImageSet, recipe: Recipe, machine: Machine, progress: Progress
) -> int:
    own_share = max(2, recipe.batch_size // machine.processes)
    phases = list(zip_longest(recipe.view_sizes, recipe.local_sizes))
    allowed = min(_TIMED_SHARE * seconds, _MOST_TIMED_SECONDS) / len(set(phases))
    step_seconds = {}
    with progress.task("Timing steps", len(set(phases))) as advance:
        for size, local_size in dict.fromkeys(phases):
            sizes = {"view_sizes": (size,), "local_sizes": (local_size,) if local_size else ()}
            rehearsal = recipe.model_copy(
                update=sizes | {"steps": _ENDLESS, "batch_size": own_share, "frozen_share": 0}
            )
            trainer = Trainer(copy.deepcopy(encoder), images, rehearsal, machine)
            step_seconds[size, local_size] = _seconds_per_step(trainer, allowed)
            advance()
    return max(1, round(seconds / (_OVERHEAD * statistics.fmean(step_seconds[phase] for phase in phases))))


def _seconds_per_step(trainer: Trainer, allowed: float) -> float:
    machine, steps = trainer.machine, count()

    def timed(length: int) -> float:
        started = time.perf_counter()
        for step in islice(steps, length):
            trainer.step(step)
        machine.synchronize()
        return time.perf_counter() - started

    # The first step compiles kernels. An accelerator's memory pool must also settle, and its graph be captured.
    timed(STEPS_TO_SETTLE if machine.accelerated else 1)
    length = _STEPS_IN_FLIGHT if machine.accelerated else 1
    timings = [timed(length)]
    while sum(timings) < allowed:
        timings.append(timed(length))
    # The median, since the first rounds still grow the heap, and a stall would cut the whole run short.
    return statistics.median(timings) / length
