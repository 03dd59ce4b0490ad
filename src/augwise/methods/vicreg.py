from __future__ import annotations

import math
from typing import ClassVar

from torch import Tensor, nn

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, Method, MethodSettings
from augwise.models.heads import mlp

_WEIGHT = 25.0  # of the invariance and of the variance, against the covariance


class VICReg(Method):
    """The two views agree, each feature varies over the batch, and no two features covary (Bardes et al. 2022)."""

    class Settings(MethodSettings):
        head_width: int = 2048
        head_dim: int = 2048

    sgd_lr = 0.03
    tiny_defaults: ClassVar = {"head_width": 256, "head_dim": 256}

    def build_projector(self) -> nn.Module:
        width = self.settings.head_width
        return mlp(self.encoder.dim, width, width, self.settings.head_dim)

    def loss(self, batch: Batch) -> Tensor:
        z = self.project(batch.views)  # [image, view, feature]
        return losses.vicreg(all_gather(z), invariance_weight=_WEIGHT, variance_weight=_WEIGHT)

    def chance(self, batch_size: int) -> float:
        # Of unrelated features of variance 1. Over a batch, their covariances have this variance.
        variance = 1 / (batch_size - 1)
        shortfall = math.sqrt(variance / (4 * math.pi))
        return _WEIGHT * (2 + shortfall) + 2 * (self.settings.head_dim - 1) * variance
