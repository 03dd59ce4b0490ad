from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch
from augwise.methods.simclr import SimCLR


class ArCL(SimCLR):
    """SimCLR that aligns each image's two least similar views (Zhao et al. 2023, Algorithm 1)."""

    class Settings(SimCLR.Settings):
        views: int = 4
        preselect: bool = False

    settings: Settings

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


@torch.no_grad()
def least_similar(first: Tensor, second: Tensor) -> Tensor:
    """For two [image, view, feature]: [image, (j, l)] with j != l and the lowest cosine of first[j] and second[l]."""
    with torch.autocast(first.device.type, enabled=False):
        cosines = normalize(first.float(), dim=-1) @ normalize(second.float(), dim=-1).transpose(1, 2)
    cosines.diagonal(dim1=1, dim2=2).fill_(math.inf)
    pairs, views = cosines.flatten(1).argmin(dim=1), first.shape[1]
    return torch.stack([pairs // views, pairs % views], dim=1)
