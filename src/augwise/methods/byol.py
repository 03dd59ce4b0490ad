from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch
from augwise.methods.teacher import TeacherMethod, TeacherSettings
from augwise.models.encoder import Encoder
from augwise.models.heads import mlp


class BYOL(TeacherMethod):
    """Each view predicts a slow teacher's projection of its partner (Grill et al. 2020)."""

    class Settings(TeacherSettings):
        head_width: int = 4096
        head_dim: int = 256

    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"head_width": 256, "head_dim": 128, "momentum": 0.9}

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__(encoder, settings)
        self.predictor = mlp(settings.head_dim, settings.head_width, settings.head_dim)

    def loss(self, batch: Batch) -> Tensor:
        z = all_gather(self.project(batch.views))  # [image, view, feature]
        predictions = self.predictor(z.flatten(0, 1)).view_as(z)
        # The squared distance between the two unit vectors.
        return 2 + 2 * losses.negative_cosine(predictions, self.targets(batch.views).flip(1))

    def chance(self, batch_size: int) -> float:
        return 2.0
