"""One training step. It depends on its number and the saved state alone, which is what makes resuming exact."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from torch import Tensor

from augwise import distributed
from augwise.data.imageset import ImageSet
from augwise.device import Machine, keep_freed_memory
from augwise.methods.base import Batch
from augwise.models.encoder import Encoder
from augwise.models.statistics import hold_fixed_statistics
from augwise.training.loader import BatchLoader
from augwise.training.optimizers import build_optimizers
from augwise.training.recipe import Recipe
from augwise.views.draw import Draw, hashed_uniform, shuffled
from augwise.views.policy import Policy, native_side
from augwise.views.render import render
from augwise.views.renderers.torch.transfer import send


class Trainer:
    """Trains `encoder` in place."""

    def __init__(self, encoder: Encoder, images: ImageSet, recipe: Recipe, machine: Machine) -> None:
        keep_freed_memory()
        self.images, self.recipe, self.machine = images, recipe, machine
        self.policy = Policy.parse(recipe.policy)
        self.indices = images.training_indices
        self.steps_per_epoch = len(self.indices) // recipe.batch_size
        self.method = recipe.build_method(encoder).train()
        hold_fixed_statistics(self.method)
        self.method.micro_batch = machine.micro_batch
        machine.place(self.method)
        self.optimizers = build_optimizers(recipe.optimizer, self.method, recipe.lr, recipe.weight_decay)
        self.scaler = machine.scaler()
        # A CPU that only renders has no core to spare, and MPS takes no work from a second thread.
        ahead = machine.device.type == "cuda" or (machine.device.type == "cpu" and not images.resident)
        self.loader = BatchLoader(self.batch, recipe.steps if ahead else 0, machine.device)
        self._peak_rates = [optimizer.defaults["lr"] for optimizer in self.optimizers]

    def batch(self, step: int) -> Batch:
        recipe, device = self.recipe, self.machine.device
        epoch, position = divmod(step, self.steps_per_epoch)
        order = _epoch_order(recipe.seed, epoch, len(self.indices))
        indices = self.indices[order[position * recipe.batch_size : (position + 1) * recipe.batch_size]]
        own = distributed.share(len(indices))
        pixels = self.images.batch(indices[own])
        plan = self.method.plan(self.policy, Draw(recipe.seed, step, pixels.shapes, own.start))
        if not native_side(self.policy):
            plan = plan.shrunk(self.method.encoder.spec.size, recipe.view_size(step))
        return Batch(render(pixels, plan, recipe.view_size(step), device), plan, send(indices, device))

    def differentiate(self, batch: Batch, step: int) -> Tensor:
        """Leaves the whole batch's gradients in the parameters. Returns the loss, still on the device."""
        if self.recipe.frozen_share:
            self.method.encoder.requires_grad_(step >= int(self.recipe.frozen_share * self.recipe.steps))
        seeds = hashed_uniform(f"{self.recipe.seed}/torch", np.array([step + (distributed.rank() << 40)]))
        with self.machine.seeded(int(seeds[0] * 2**53)), self.machine.autocast():
            loss = self.method.loss(batch)
        self.scaler.scale(loss).backward()
        distributed.average_gradients(self.method.parameters())
        return loss.detach()

    def learn(self, batch: Batch, step: int) -> Tensor:
        loss = self.differentiate(batch, step)
        for optimizer, peak in zip(self.optimizers, self._peak_rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = peak * self.recipe.lr_factor(step)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.method.after_step()
        return loss

    def step(self, step: int) -> Tensor:
        at_once = self.machine.micro_batch or self.recipe.batch_size // distributed.size()
        remedy = (
            f"Add --resume --micro-batch {max(2, at_once // 2)}, which keeps the batch of {self.recipe.batch_size}, "
            "or start again with a lower --batch-size or --size."
        )
        with self.machine.explaining_memory(f"{at_once} images at a time", remedy):
            return self.learn(self.loader.take(step), step)


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return shuffled(np.arange(count), f"{seed}/order/{epoch}")
