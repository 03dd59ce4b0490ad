"""Turn minutes into steps, once, by timing a copy of the network."""

from __future__ import annotations

import copy
import statistics
import time

from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.models.encoder import Encoder
from augwise.progress import Progress
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer

_TIMED_SHARE = 0.04  # of the run's time goes to timing it
_MOST_TIMED_SECONDS = 20.0  # by then the median is steady
# For the monitor and the checkpoints, which the timed steps leave out.
_OVERHEAD = 1.02


def steps_within(
    seconds: float, encoder: Encoder, images: ImageSet, recipe: Recipe, machine: Machine, progress: Progress
) -> int:
    # In a run this short, one step has each view size.
    own_share = max(2, recipe.batch_size // machine.processes)
    rehearsal = recipe.model_copy(update={"steps": len(recipe.view_sizes), "batch_size": own_share, "frozen_share": 0})
    trainer = Trainer(copy.deepcopy(encoder), images, rehearsal, machine)

    def rehearse() -> float:
        machine.synchronize()
        started = time.perf_counter()
        for step in range(rehearsal.steps):
            trainer.step(step)
        machine.synchronize()
        return time.perf_counter() - started

    allowed = min(_TIMED_SHARE * seconds, _MOST_TIMED_SECONDS)
    with progress.task("Timing steps", 100) as advance:
        # The first round compiles kernels. An accelerator also needs a second, in which its memory pool settles.
        for _ in range(1 + machine.accelerated):
            rehearse()
        timings = [rehearse()]
        while sum(timings) < allowed:
            advance(round(100 * timings[-1] / allowed))
            timings.append(rehearse())
    # The median, since the first rounds still grow the heap, and a stall would cut the whole run short.
    return max(1, round(seconds / (_OVERHEAD * statistics.median(timings) / rehearsal.steps)))
