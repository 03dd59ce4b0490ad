from __future__ import annotations

import math

import torch
from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.arcl import least_similar
from augwise.methods.base import Batch
from augwise.methods.simclr import SimCLR


class HardViews(SimCLR):
    """SimCLR's own loss on each image's two least similar views. Unlike in ArCL, they are the negatives too."""

    class Settings(SimCLR.Settings):
        views: int = 4

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        worst = z[torch.arange(len(z), device=z.device)[:, None], least_similar(z, z)]
        return losses.nt_xent(all_gather(worst), self.settings.temperature)

    def chance(self, batch_size: int) -> float:
        return math.log(2 * batch_size - 1)
