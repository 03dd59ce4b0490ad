from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, ManyViewSettings, Method


class SimCLR(Method):
    """Each view picks its partner from among the batch's other views (Chen et al. 2020)."""

    class Settings(ManyViewSettings):
        temperature: float = 0.5

    settings: Settings
    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"temperature": 0.2, "head_width": 256}

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        return losses.nt_xent(all_gather(z), self.settings.temperature)

    def chance(self, batch_size: int) -> float:
        return math.log(1 + self.settings.views * (batch_size - 1))
