from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, ManyViewSettings, Method
from augwise.methods.pairs import least_similar


class ArCL(Method):
    """SimCLR that aligns each image's two least similar views (Zhao et al. 2023, Algorithm 1)."""

    class Settings(ManyViewSettings):
        temperature: float = 0.5
        views: int = 4
        preselect: bool = False

    settings: Settings
    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"temperature": 0.2, "head_width": 256}

    def loss(self, batch: Batch) -> Tensor:
        project = self.project_needed if self.settings.preselect and self.settings.views > 4 else self.project
        z = project(batch.views)  # [image, view, feature]
        return losses.arcl(all_gather(z), self.settings.temperature)

    def project_needed(self, views: Tensor) -> Tensor:
        """The four views that the loss reads: the first two, and the worst pair, found without gradients.

        With BatchNorm this is an approximation, since each pass has its own statistics.
        """
        anchors = self.project(views[:, :2])
        with torch.no_grad():
            z = torch.cat([anchors, self.project(views[:, 2:])], dim=1)
        images = torch.arange(len(views), device=views.device)[:, None]
        return torch.cat([anchors, self.project(views[images, least_similar(z, z)])], dim=1)

    def chance(self, batch_size: int) -> float:
        return math.log(2 * batch_size - 1)
