from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, encode
from augwise.methods.teacher import TeacherMethod, TeacherSettings
from augwise.models.encoder import Encoder
from augwise.models.heads import mlp

_BOTTLENECK = 256  # the paper's
_CENTRE_MOMENTUM = 0.9  # the paper's
# The teacher's temperature as a share of the student's: the paper's 0.04 and 0.1.
_SHARPENING = 0.4


class DINO(TeacherMethod):
    """Every view, large or small, predicts a slow teacher's prototypes for the large ones (Caron et al. 2021)."""

    class Settings(TeacherSettings):
        local_views: int = 6
        temperature: float = 0.1
        head_width: int = 2048
        head_dim: int = 4096  # the number of prototypes

        def local_view_count(self) -> int:
            return self.local_views

    settings: Settings
    centre: Tensor
    sgd_lr = 0.06
    tiny_defaults: ClassVar = {"local_views": 2, "head_width": 256, "head_dim": 512, "momentum": 0.9}

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__(encoder, settings)
        self.register_buffer("centre", torch.zeros(settings.head_dim))

    def build_projector(self) -> nn.Module:
        width = self.settings.head_width
        # The last BatchNorm takes out any direction that is common to all images.
        bottleneck = mlp(self.encoder.dim, width, width, _BOTTLENECK, normalise_output=True)
        return bottleneck.append(Prototypes(self.settings.head_dim))

    def loss(self, batch: Batch) -> Tensor:
        sizes = [views for views in (batch.views, batch.local_views) if views is not None]
        by_size = [encode(self.encoder, views, self.micro_batch).unflatten(0, views.shape[:2]) for views in sizes]
        features = torch.cat(by_size, dim=1)  # [image, view, feature], the large views first
        student = all_gather(self.projector(features.flatten(0, 1)).unflatten(0, features.shape[:2]))
        teacher = self.targets(batch.views).float()  # [image, large view, prototype]
        self._batch_centre = teacher.mean(dim=(0, 1))
        temperature = self.settings.temperature
        return losses.dino(student, teacher - self.centre, temperature, _SHARPENING * temperature)

    def after_step(self) -> None:
        super().after_step()
        self.centre.lerp_(self._batch_centre, 1 - _CENTRE_MOMENTUM)

    def chance(self, batch_size: int) -> float:
        # The cosines of a random direction with the prototypes have the variance 1 / bottleneck.
        return math.log(self.settings.head_dim) + 1 / (2 * _BOTTLENECK * self.settings.temperature**2)


class Prototypes(nn.Module):
    """The cosine of each input with each of `count` learnt directions."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(normalize(torch.randn(count, _BOTTLENECK)))

    def forward(self, features: Tensor) -> Tensor:
        return normalize(features) @ normalize(self.directions).T
