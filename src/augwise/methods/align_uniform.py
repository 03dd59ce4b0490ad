from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, Method, MethodSettings


class AlignUniform(Method):
    """Pull an image's views together, and spread the images over the sphere (Wang and Isola 2020)."""

    Settings = MethodSettings
    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"head_width": 256}

    def loss(self, batch: Batch) -> Tensor:
        z = all_gather(self.project(batch.views))  # [image, view, feature]
        return losses.alignment(z) + (losses.uniformity(z[:, 0]) + losses.uniformity(z[:, 1])) / 2

    def chance(self, batch_size: int) -> float:
        # Random unit vectors: alignment 2, and uniformity -4 + 8/D to first order.
        return -2 + 8 / self.settings.head_dim
