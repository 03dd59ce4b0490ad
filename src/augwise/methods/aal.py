from __future__ import annotations

import math

from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch
from augwise.methods.simclr import SimCLR


class AAL(SimCLR):
    """ArCL's control for merely having more views: it aligns all pairs, not the worst (Zhao et al. 2023)."""

    class Settings(SimCLR.Settings):
        views: int = 4

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        return losses.aal(all_gather(z), self.settings.temperature)

    def chance(self, batch_size: int) -> float:
        return math.log(2 * batch_size - 1)
