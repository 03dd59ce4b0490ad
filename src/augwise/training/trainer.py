"""One training step. It depends on its number and the saved state alone, which is what makes resuming exact."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from augwise import distributed
from augwise.data.imageset import ImageSet
from augwise.device import Machine, keep_freed_memory
from augwise.errors import TrainingError
from augwise.methods.base import Batch, Method
from augwise.models.encoder import Encoder
from augwise.models.statistics import hold_fixed_statistics
from augwise.training.loader import BatchLoader
from augwise.training.optimizers import build_optimizers
from augwise.training.recipe import Recipe
from augwise.views.draw import hashed_uniform


class Trainer:
    """Trains an encoder in place, but for the parameters that are frozen in it.

    `model` is the encoder, for which the recipe builds its method, or else a method that holds one. It learns from the
    images at `indices`, by default all training images.
    """

    def __init__(
        self,
        model: Encoder | Method,
        images: ImageSet,
        recipe: Recipe,
        machine: Machine,
        indices: np.ndarray | None = None,
    ) -> None:
        keep_freed_memory()
        self.images = images
        self.recipe = recipe
        self.machine = machine
        self.method = model if isinstance(model, Method) else recipe.build_method(model)
        self.method.train()
        hold_fixed_statistics(self.method)
        self.method.micro_batch = machine.micro_batch
        machine.place(self.method)
        for each in self.method.modules() if machine.compiles else ():
            if isinstance(each, Encoder):  # a method may hold a slowly following copy too
                each.backbone.compile(dynamic=False)
        self.optimizers = self._build_optimizers()
        self.scaler = machine.scaler()
        self.loader = BatchLoader(images, self.method, recipe, machine, indices)
        self.policy = self.loader.policy
        self.steps_per_epoch = self.loader.steps_per_epoch
        self._peak_lrs = [optimizer.defaults["lr"] for optimizer in self.optimizers]
        self._unfrozen = [parameter for parameter in self.method.encoder.parameters() if parameter.requires_grad]

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        recipe, method = self.recipe, self.method
        if recipe.head_lr is None:
            return build_optimizers(recipe.optimizer, method, recipe.lr, recipe.weight_decay)
        return [
            *build_optimizers(recipe.optimizer, method.encoder, recipe.lr, recipe.weight_decay),
            *build_optimizers(recipe.optimizer, method.projector, recipe.head_lr, recipe.weight_decay),
        ]

    def batch(self, step: int) -> Batch:
        return self.loader.make(step)

    def differentiate(self, batch: Batch, step: int) -> Tensor:
        """Leaves the whole batch's gradients in the parameters. Returns the loss, still on the device."""
        if self.recipe.frozen_share:
            for parameter in self._unfrozen:
                parameter.requires_grad_(step >= int(self.recipe.frozen_share * self.recipe.steps))
        seeds = hashed_uniform(f"{self.recipe.seed}/torch", np.array([step + (distributed.rank() << 40)]))
        with self.machine.seeded(int(seeds[0] * 2**53)), self.machine.autocast():
            loss = self.method.loss(batch)
        with distributed.averaging_gradients(self.method.parameters()):
            self.scaler.scale(loss).backward()
        return loss.detach()

    def learn(self, batch: Batch, step: int) -> Tensor:
        loss = self.differentiate(batch, step)
        for optimizer, peak in zip(self.optimizers, self._peak_lrs, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = peak * self.recipe.lr_factor(step)
            with self.machine.autocast():  # for Muon's matrix products, which need no precision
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
        with self.machine.explaining_memory(f"{at_once} images at a time", remedy), self.machine.autotuning():
            try:
                return self.learn(self.loader.take(step), step)
            except torch._dynamo.exc.TorchDynamoException as error:
                raise TrainingError(
                    f"torch.compile failed: {str(error).strip().splitlines()[0]}. Leave out --compile."
                ) from None
