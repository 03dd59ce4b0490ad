"""What BYOL and DINO share: a slow copy of the network that gives the targets (Tarvainen and Valpola 2017)."""

from __future__ import annotations

import copy
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from augwise import distributed
from augwise.methods.base import Method, MethodSettings, encode
from augwise.models.encoder import Encoder

_SLOW = 0.99


class TeacherSettings(MethodSettings):
    momentum: float = _SLOW


class Teacher(nn.Sequential):
    """It stays in evaluation mode, so a target has no dropout in it and does not depend on the rest of the batch."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class TeacherMethod(Method):
    settings: TeacherSettings

    def __init__(self, encoder: Encoder, settings: TeacherSettings) -> None:
        super().__init__(encoder, settings)
        # The student skips what an earlier run fitted at its end, so the teacher must not have it either.
        encoder.family.finish_training(encoder.backbone, None)
        self.teacher = copy.deepcopy(Teacher(self.encoder, self.projector)).requires_grad_(False).eval()

    @torch.no_grad()
    def targets(self, views: Tensor) -> Tensor:
        """The teacher's projections [image, view, feature] of every process's images."""
        encoder, projector = self.teacher
        z = distributed.all_gather(projector(encode(encoder, views, self.micro_batch)).unflatten(0, views.shape[:2]))
        # A fast teacher outruns its BatchNorm statistics, and a direction common to all images would swamp the rest.
        return z - z.mean(dim=(0, 1)) if self.settings.momentum < _SLOW else z

    @torch.no_grad()
    def after_step(self) -> None:
        """The teacher's BatchNorm statistics follow the student's as its weights do (Cai et al. 2021)."""
        distributed.average(_statistics(self.network))  # or each process would have a teacher of its own
        slow, fast = ([*network.parameters(), *_statistics(network)] for network in (self.teacher, self.network))
        get_ema_multi_avg_fn(self.settings.momentum)(slow, fast, None)

    def after_init(self) -> None:
        self.teacher.load_state_dict(self.network.state_dict())


def _statistics(network: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in network.named_buffers() if name.endswith(("running_mean", "running_var"))]
