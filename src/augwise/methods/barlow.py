from __future__ import annotations

from typing import ClassVar

from torch import Tensor, nn

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, Method, MethodSettings
from augwise.models.heads import mlp


class BarlowTwins(Method):
    """Each feature should agree across the two views, and with no other feature (Zbontar et al. 2021)."""

    class Settings(MethodSettings):
        head_width: int = 2048
        head_dim: int = 2048
        redundancy_weight: float = 0.005

    settings: Settings
    sgd_lr = 0.11
    tiny_defaults: ClassVar = {"head_width": 256, "head_dim": 256, "redundancy_weight": 0.02}

    def build_projector(self) -> nn.Module:
        width = self.settings.head_width
        return mlp(self.encoder.dim, width, width, self.settings.head_dim)

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        return losses.barlow_twins(all_gather(z), self.settings.redundancy_weight)

    def chance(self, batch_size: int) -> float:
        # Between unrelated features, a correlation over the batch has mean 0 and this variance.
        dim, variance = self.settings.head_dim, 1 / (batch_size - 1)
        return dim * (1 + variance + self.settings.redundancy_weight * (dim - 1) * variance)
