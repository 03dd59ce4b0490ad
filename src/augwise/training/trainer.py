"""One training step. It depends on its number and the saved state alone, which is what makes resuming exact."""

from __future__ import annotations

from functools import partial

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
from augwise.training.monitor import recording
from augwise.training.optimizers import build_optimizers
from augwise.training.recipe import Recipe
from augwise.training.replay import Learnt, Replay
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
        replays = machine.replays and recipe.optimizer != "lars"  # timm's reads its rate in Python
        self.optimizers = self._build_optimizers(replays)
        self.scaler = machine.scaler()
        self.loader = BatchLoader(images, self.method, recipe, machine, indices)
        self.policy = self.loader.policy
        self.steps_per_epoch = self.loader.steps_per_epoch
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._peak_lrs = [group["lr"] for group in self._groups]
        self.outputs: dict[str, list[Tensor]] = {}  # of the encoder and of the projector, in the last step
        self.replay = Replay(self._learn, self._state, machine.device, self.loader.wait) if replays else None
        self._unfrozen = [parameter for parameter in self.method.encoder.parameters() if parameter.requires_grad]

    def _build_optimizers(self, capturable: bool) -> list[torch.optim.Optimizer]:
        recipe, method = self.recipe, self.method
        build = partial(build_optimizers, recipe.optimizer, weight_decay=recipe.weight_decay, capturable=capturable)
        if recipe.head_lr is None:
            return build(method, recipe.lr)
        return [
            *build(method.encoder, recipe.lr, first_lr_share=recipe.first_lr_share),
            *build(method.projector, recipe.head_lr),
        ]

    def batch(self, step: int) -> Batch:
        return self.loader.make(step)

    def differentiate(self, batch: Batch) -> Learnt:
        """Leaves the whole batch's gradients in the parameters."""
        with recording(self.method) as outputs, self.machine.autocast():
            loss = self.method.loss(batch)
        with distributed.averaging_gradients(self.method.parameters()):
            self.scaler.scale(loss).backward()
        return Learnt(loss.detach(), outputs)

    def learn(self, batch: Batch, step: int) -> Tensor:
        """Returns the loss, still on the device. All that depends on the step's number is settled here."""
        frozen = step < int(self.recipe.frozen_share * self.recipe.steps)
        for parameter in self._unfrozen if self.recipe.frozen_share else ():
            parameter.requires_grad_(not frozen)
        self._set_rates(self.recipe.lr_factor(step))
        uniform = hashed_uniform(f"{self.recipe.seed}/torch", np.array([step + (distributed.rank() << 40)]))
        seed = int(uniform[0] * 2**53)
        with self.machine.seeded(seed):
            learnt = self.replay.step(batch, frozen, partial(self._reset, seed)) if self.replay else self._learn(batch)
        self.outputs = learnt.outputs
        return learnt.loss

    def _reset(self, seed: int) -> None:
        self.method.zero_grad()
        self.machine.seed(seed)

    def _set_rates(self, factor: float) -> None:
        for group, peak in zip(self._groups, self._peak_lrs, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * factor)
            elif self.replay:  # a graph would freeze a number
                group["lr"] = torch.full((), peak * factor, device=self.machine.device)
            else:
                group["lr"] = peak * factor

    def _learn(self, batch: Batch) -> Learnt:
        learnt = self.differentiate(batch)
        for optimizer in self.optimizers:
            with self.machine.autocast():  # for Muon's matrix products, which need no precision
                self.scaler.step(optimizer)
        self.method.zero_grad()
        self.scaler.update()
        self.method.after_step()
        return learnt

    def _state(self) -> list[Tensor]:
        """Every tensor that a step changes."""
        slots = [slot for optimizer in self.optimizers for each in optimizer.state.values() for slot in each.values()]
        return [tensor.detach() for tensor in (*self.method.parameters(), *self.method.buffers(), *slots)]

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
