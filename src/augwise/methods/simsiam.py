from __future__ import annotations

from typing import ClassVar

from torch import Tensor, nn

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, Method, MethodSettings
from augwise.models.encoder import Encoder
from augwise.models.heads import mlp


class SimSiam(Method):
    """Each view predicts its partner's projection, which gets no gradient (Chen and He 2021)."""

    class Settings(MethodSettings):
        head_width: int = 2048
        head_dim: int = 2048

    sgd_lr = 0.05
    tiny_defaults: ClassVar = {"head_width": 256, "head_dim": 256}

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__(encoder, settings)
        self.predictor = mlp(settings.head_dim, settings.head_dim // 4, settings.head_dim)

    def build_projector(self) -> nn.Module:
        return mlp(self.encoder.dim, self.settings.head_width, self.settings.head_dim, normalise_output=True)

    def loss(self, batch: Batch) -> Tensor:
        z = all_gather(self.project(batch.views))  # [image, view, feature]
        predictions = self.predictor(z.flatten(0, 1)).view_as(z)
        return losses.negative_cosine(predictions, z.flip(1))

    def chance(self, batch_size: int) -> float:
        return 0.0
