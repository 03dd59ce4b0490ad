"""The supervised row. It is no method of `train`, whose scores rely on training never seeing a label."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from augwise.data.imageset import NO_LABEL
from augwise.methods.base import Batch, ManyViewSettings, Method
from augwise.models.encoder import Encoder
from augwise.runs.setup import Start
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer


class Supervised(Method):
    codes: Tensor

    def __init__(self, encoder: Encoder, codes: Tensor) -> None:
        super().__init__(encoder, ManyViewSettings(views=1, head_dim=int(codes.max()) + 1))
        self.register_buffer("codes", codes, persistent=False)

    def build_projector(self) -> nn.Module:
        head = nn.Linear(self.encoder.dim, self.settings.head_dim)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return head

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.project(batch.views)[:, 0].float(), self.codes[batch.ids], ignore_index=NO_LABEL)

    def chance(self, batch_size: int) -> float:
        return math.log(self.settings.head_dim)


def supervised_trainer(start: Start) -> Trainer:
    """On the batches and with the optimiser that a run would have."""
    assert start.images.target is not None
    codes = torch.from_numpy(start.images.target.codes)

    class SupervisedRecipe(Recipe):
        def build_method(self, encoder: Encoder) -> Method:
            return Supervised(encoder, codes)

    return Trainer(start.encoder, start.images, SupervisedRecipe(**dict(start.record.recipe)), start.machine)
