"""Make each step's batch of views, and where that pays make the next one while the network works on this one."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from torch import Tensor

from augwise import distributed
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.methods.base import Batch, Method
from augwise.training.recipe import Recipe
from augwise.views.draw import Draw, shuffled
from augwise.views.plan import Plan
from augwise.views.policy import Policy, for_local_views, native_side
from augwise.views.render import render
from augwise.views.renderers.torch.transfer import keep_on_device, send

# Boxes are drawn on a square of this side, so that rounding to its pixels moves them little.
_SQUARE = 4096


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
        self._ahead: dict[int, Future[Batch]] = {}
        self._thread = ThreadPoolExecutor(1, initializer=machine.make_current)

    def take(self, step: int) -> Batch:
        started = time.perf_counter()
        batch = self._ahead[step].result() if step in self._ahead else self.make(step)
        self.seconds_waited += time.perf_counter() - started
        ahead = self.machine.prefetches(self.images.resident) and step + 1 < self.recipe.steps
        self._ahead = {step + 1: self._thread.submit(self.make, step + 1)} if ahead else {}
        return batch

    def make(self, step: int) -> Batch:
        recipe, device = self.recipe, self.machine.device
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _epoch_order(recipe.seed, epoch, len(self.indices))
        indices = self.indices[order[position * recipe.batch_size : (position + 1) * recipe.batch_size]]
        own = distributed.share(len(indices))
        pixels = self.images.batch(indices[own])
        draw = Draw(recipe.seed, step, pixels.shapes, own.start)
        size = recipe.view_size(step)

        if recipe.squash:
            plan = squashed_plan(partial(self.method.plan, self.policy), draw)
        else:
            plan = self.method.plan(self.policy, draw)
        plan = self._for_size(plan, size)
        views = render(pixels, plan, size, device, self._resident)
        local_views = None
        if local_size := recipe.local_size(step):
            local_plan = self.method.local_plan(for_local_views(self.policy, local_size / size), draw)
            local_views = render(pixels, self._for_size(local_plan, local_size), local_size, device, self._resident)
        return Batch(views, plan, send(indices, device), local_views)

    def _for_size(self, plan: Plan, size: int) -> Plan:
        return plan if native_side(self.policy) else plan.shrunk(self.method.encoder.spec.size, size)

    def _pixels_on_device(self) -> Tensor | None:
        if not (self.machine.accelerated and self.images.resident):
            return None
        pixels = self.images.batch(np.arange(len(self.images)))
        return keep_on_device(pixels, self.machine.device) if self.machine.keeps_pixels(pixels.buffer.nbytes) else None


def squashed_plan(sample: Callable[[Draw], Plan], draw: Draw) -> Plan:
    """A plan whose crops are of the image squashed to a square, as an encoder with the frame `whole` sees it.

    An ordinary crop is nearly square, so of a long image it shows a small part, at another scale.
    """
    plan = sample(replace(draw, shapes=np.full_like(draw.shapes, _SQUARE)))
    boxes = plan.columns["crop"].copy()
    for axis, (start, length) in enumerate((("top", "height"), ("left", "width"))):
        side = draw.shapes[:, axis, None]
        boxes[length] = np.maximum(1, np.rint(boxes[length] / _SQUARE * side))
        boxes[start] = np.minimum(np.rint(boxes[start] / _SQUARE * side), side - boxes[length])
    return Plan(plan.columns | {"crop": boxes})


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return shuffled(np.arange(count), f"{seed}/order/{epoch}")
