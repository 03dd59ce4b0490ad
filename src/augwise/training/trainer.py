"""One training step. It depends on its number and the saved state alone, which is what makes resuming exact."""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np
from torch import Tensor

from augwise.data.imageset import ImageSet
from augwise.errors import TrainingError
from augwise.methods.base import Batch
from augwise.models.encoder import Encoder
from augwise.training.machine import Machine, keep_freed_memory
from augwise.training.optimizers import build_optimizers, rate_factor
from augwise.training.recipe import Recipe
from augwise.views.batched.transfer import send
from augwise.views.draw import Draw, hashed_uniform, shuffled
from augwise.views.policy import Policy
from augwise.views.render import render


class Trainer:
    """Trains `encoder` in place."""

    def __init__(self, encoder: Encoder, images: ImageSet, recipe: Recipe, machine: Machine) -> None:
        keep_freed_memory()
        self.images, self.recipe, self.machine = images, recipe, machine
        self.policy = Policy.parse(recipe.policy)
        self.indices = images.training_indices
        self.steps_per_epoch = len(self.indices) // recipe.batch_size
        self.method = recipe.build_method(encoder).train()
        machine.place(self.method)
        self.optimizers = build_optimizers(recipe.optimizer, self.method, recipe.lr, recipe.weight_decay)
        self.scaler = machine.scaler()
        self._peak_rates = [optimizer.defaults["lr"] for optimizer in self.optimizers]

    def batch(self, step: int) -> Batch:
        recipe, device = self.recipe, self.machine.device
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _epoch_order(recipe.seed, epoch, len(self.indices))
        indices = self.indices[order[position * recipe.batch_size : (position + 1) * recipe.batch_size]]
        pixels = self.images.batch(indices)
        plan = self.method.plan(self.policy, Draw(recipe.seed, step, pixels.shapes))
        plan = plan.shrunk(self.method.encoder.spec.size, recipe.view_size(step))
        return Batch(render(pixels, plan, recipe.view_size(step), device), plan, send(indices, device))

    def learn(self, batch: Batch, step: int) -> Tensor:
        """Returns the loss, still on the device."""
        step_seed = int(hashed_uniform(f"{self.recipe.seed}/torch", np.array([step]))[0] * 2**53)
        with self.machine.seeded(step_seed), self.machine.autocast():
            loss = self.method.loss(batch)
        self.scaler.scale(loss).backward()
        for optimizer, peak in zip(self.optimizers, self._peak_rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = peak * rate_factor(step, self.recipe.steps)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.method.after_step()
        return loss.detach()

    def step(self, step: int) -> Tensor:
        try:
            return self.learn(self.batch(step), step)
        except (MemoryError, RuntimeError) as error:
            # Only CUDA raises a type of its own for this.
            if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
                raise TrainingError(
                    f"A step of {self.recipe.batch_size} images does not fit in the memory of {self.machine.device}. "
                    "Start again with a lower --batch-size or --size."
                ) from None
            raise


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return shuffled(np.arange(count), f"{seed}/order/{epoch}")
