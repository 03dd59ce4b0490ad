"""Make each step's batch of views, and where that pays make the next ones while the network works on this one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from augwise import distributed
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.methods.base import Batch, Method
from augwise.training.recipe import Recipe
from augwise.views.draw import Draw, shuffled
from augwise.views.plan import Plan, squashed_plan
from augwise.views.policy import Policy, for_local_views, native_side
from augwise.views.render import render
from augwise.views.renderers.torch.transfer import keep_on_device, send

# A launch costs the host more than it costs an accelerator, so several steps' views share theirs.
_MOST_STEPS_TOGETHER = 16
_MOST_VALUES_TOGETHER = 1 << 26


class BatchLoader:
    """A batch depends on its step alone, so it is the same whenever and by whichever thread it is made."""

    def __init__(
        self, images: ImageSet, method: Method, recipe: Recipe, machine: Machine, indices: np.ndarray | None = None
    ) -> None:
        self.images = images
        self.method = method
        self.recipe = recipe
        self.machine = machine
        self.policy = Policy.parse(recipe.policy)
        self.indices = images.training_indices if indices is None else indices
        self.steps_per_epoch = len(self.indices) // recipe.batch_size
        self.seconds_waited = 0.0
        self._resident = self._pixels_on_device()
        self._made: dict[int, Batch] = {}
        self._ahead: dict[int, Future[dict[int, Batch]]] = {}  # by the first of their steps
        self._thread = ThreadPoolExecutor(1, initializer=machine.make_current)

    def take(self, step: int) -> Batch:
        if step not in self._made:
            started = time.perf_counter()
            steps = self._steps_with(step)
            ahead = self._ahead.pop(steps.start, None)
            self._made = ahead.result() if ahead else self._make_together(steps)
            self.seconds_waited += time.perf_counter() - started
            if self.machine.prefetches(self.images.resident) and steps.stop < self.recipe.steps:
                self._ahead = {steps.stop: self._thread.submit(self._make_together, self._steps_with(steps.stop))}
        return self._made.pop(step)

    def wait(self) -> None:
        """Until its thread has nothing more to send to the device."""
        wait(self._ahead.values())

    def make(self, step: int) -> Batch:
        return self._make_together(range(step, step + 1))[step]

    def _steps_with(self, step: int) -> range:
        """Those whose views are made together with this one's. They are the same wherever a run was resumed."""
        recipe = self.recipe
        if self._resident is None:
            return range(step, step + 1)
        per_view = self.images.channels * max(recipe.view_sizes) ** 2
        values = recipe.batch_size * self.method.settings.view_count() * per_view
        length = max(1, min(_MOST_STEPS_TOGETHER, _MOST_VALUES_TOGETHER // values))
        first = step - step % length
        near = range(first, min(first + length, recipe.steps))
        alike = [each for each in near if recipe.phase(each) == recipe.phase(step)]
        return range(alike[0], alike[-1] + 1)

    def _make_together(self, steps: range) -> dict[int, Batch]:
        recipe, device = self.recipe, self.machine.device
        indices = np.stack([self._indices_of(step) for step in steps])
        own = distributed.share(recipe.batch_size)
        pixels = self.images.batch(indices[:, own].flatten())
        draw = Draw(recipe.seed, steps.start, pixels.shapes, own.start, len(steps))

        def rendered(plan: Plan, size: int) -> tuple[Tensor, ...]:
            return render(pixels, plan, size, device, self._resident).chunk(len(steps))

        size = recipe.view_size(steps.start)
        sample = partial(self.method.plan, self.policy)
        plan = self._for_size(squashed_plan(sample, draw) if recipe.squash else sample(draw), size)
        views = rendered(plan, size)
        local_views: Sequence[Tensor | None] = [None] * len(steps)
        if local_size := recipe.local_size(steps.start):
            policy = for_local_views(self.policy, local_size / size)
            local_views = rendered(self._for_size(self.method.local_plan(policy, draw), local_size), local_size)
        count = len(draw.shapes) // len(steps)
        plans = [plan[first : first + count] for first in range(0, len(draw.shapes), count)]
        return dict(zip(steps, map(Batch, views, plans, send(indices, device), local_views), strict=True))

    def _indices_of(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _epoch_order(self.recipe.seed, epoch, len(self.indices))
        return self.indices[order[position * self.recipe.batch_size : (position + 1) * self.recipe.batch_size]]

    def _for_size(self, plan: Plan, size: int) -> Plan:
        return plan if native_side(self.policy) else plan.shrunk(self.method.encoder.spec.size, size)

    def _pixels_on_device(self) -> Tensor | None:
        if not (self.machine.accelerated and self.images.resident):
            return None
        pixels = self.images.batch(np.arange(len(self.images)))
        return keep_on_device(pixels, self.machine.device) if self.machine.keeps_pixels(pixels.buffer.nbytes) else None


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return shuffled(np.arange(count), f"{seed}/order/{epoch}")
