from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, ManyViewSettings, Method


class AAL(Method):
    """ArCL's control for merely having more views: it aligns all pairs, not the worst (Zhao et al. 2023)."""

    class Settings(ManyViewSettings):
        temperature: float = 0.5
        views: int = 4

    settings: Settings
    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"temperature": 0.2, "head_width": 256}

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        return losses.aal(all_gather(z), self.settings.temperature)

    def chance(self, batch_size: int) -> float:
        return math.log(2 * batch_size - 1)
