"""What the training loop asks of a method."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from augwise.device import safe_convolutions
from augwise.models.encoder import Encoder
from augwise.models.heads import mlp
from augwise.views.draw import Draw
from augwise.views.plan import Plan
from augwise.views.policy import Policy


@dataclass(frozen=True)
class Batch:
    """The views and the plan are this process's share. A loss is of the whole batch: it gathers what it needs."""

    views: Tensor  # [image, view, channel, row, column]
    plan: Plan
    ids: Tensor  # positions in the data set, of every process's images
    local_views: Tensor | None = None  # for multi-crop: more views, which are smaller and show less of the image


class MethodSettings(BaseModel):
    """Each method extends this with its own settings. The defaults are its paper's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_width: int = 512
    head_dim: int = 128
    # Ops whose parameters all the views of an image have in common.
    share: tuple[str, ...] = ()

    def view_count(self) -> int:
        return 2

    def local_view_count(self) -> int:
        return 0

    def required_ops(self) -> tuple[str, ...]:
        """These are added to a policy that lacks them."""
        return self.share

    def encoder_heads(self) -> tuple[str, ...]:
        """The heads that stay in the encoder, each with its own last stage."""
        return ()


class ManyViewSettings(MethodSettings):
    views: int = 2

    def view_count(self) -> int:
        return self.views


class Method(nn.Module, ABC):
    Settings: ClassVar[type[MethodSettings]]
    # The papers' SGD learning rate at a batch of 512.
    sgd_lr: ClassVar[float]
    # The settings that differ for `tiny`, whose runs are short and whose backbone is smaller than a paper's head.
    tiny_defaults: ClassVar[dict[str, float]]
    must_spread: ClassVar[bool] = True  # embeddings that lie along few directions have collapsed

    def __init__(self, encoder: Encoder, settings: MethodSettings) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = encoder
        self.projector = self.build_projector()
        self.micro_batch: int | None = None

    def build_projector(self) -> nn.Module:
        return mlp(self.encoder.dim, self.settings.head_width, self.settings.head_dim)

    @property
    def network(self) -> nn.Sequential:
        return nn.Sequential(self.encoder, self.projector)

    def project(self, views: Tensor) -> Tensor:
        """[image, view, channel, row, column] to [image, view, feature]."""
        return self.projector(encode(self.encoder, views, self.micro_batch)).unflatten(0, views.shape[:2])

    def plan(self, policy: Policy, draw: Draw) -> Plan:
        return self._sample(policy, draw, self.settings.view_count())

    def local_plan(self, policy: Policy, draw: Draw) -> Plan:
        """The local views are numbered after the others, so they draw numbers of their own."""
        first = self.settings.view_count()
        return self._sample(policy, draw, first + self.settings.local_view_count())[:, first:]

    def _sample(self, policy: Policy, draw: Draw, views: int) -> Plan:
        plan = policy.sample(draw, views)
        for name in self.settings.share:
            plan = plan.sharing(name, range(1, plan.shape[1]))
        return plan

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def chance(self, batch_size: int) -> float:
        """The loss of projections that say nothing about their image."""

    def after_step(self) -> None:
        """Update whatever the optimiser does not."""

    def after_init(self) -> None:
        """Catch up with weights that were just taken from another run."""


def encode(encoder: nn.Module, views: Tensor, micro_batch: int | None) -> Tensor:
    """[image, view, channel, row, column] to [image * view, feature], `micro_batch` images at a time.

    Each part's activations are dropped, and made again when the gradient of its features is known (Gao et al. 2021).
    So the loss sees the whole batch, while memory holds one part.
    """
    if micro_batch is None:
        return encoder(views.flatten(0, 1))
    count = min(math.ceil(len(views) / micro_batch), len(views) // 2)  # BatchNorm needs two images
    parts = (part.flatten(0, 1) for part in views.tensor_split(max(1, count)))
    return torch.cat([checkpoint(encoder, part, use_reentrant=False, context_fn=_contexts) for part in parts])


def _contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
    """For the first pass and the second, which torch gives the first one's autocast but not our rule for it."""
    return nullcontext(), safe_convolutions()
