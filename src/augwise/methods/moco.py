from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from augwise import losses
from augwise.distributed import all_gather
from augwise.methods.base import Batch, Method, MethodSettings
from augwise.methods.momentum import KeyQueue, follow, frozen_copy, in_splits
from augwise.models.encoder import Encoder


class MoCo(Method):
    """Each view picks its partner's key, made by a slow copy, from a queue of old keys (He et al. 2020)."""

    class Settings(MethodSettings):
        temperature: float = 0.1
        queue_size: int = 4096
        momentum: float = 0.99

    settings: Settings
    sgd_rate = 0.08
    tiny_defaults: ClassVar = {"temperature": 0.2, "head_width": 256, "queue_size": 1024, "momentum": 0.95}

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__(encoder, settings)
        self.key_network = frozen_copy(self.query_network)
        self.queue = KeyQueue(settings.queue_size, settings.head_dim)

    @property
    def query_network(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.projector)

    def loss(self, batch: Batch) -> Tensor:
        queries = in_splits(self.query_network, batch.views, shuffle=False)  # [image, view, feature]
        with torch.no_grad():
            keys = in_splits(self.key_network, batch.views, shuffle=True)
        ids = batch.ids.repeat_interleave(2)
        self._latest = keys.flatten(0, 1), ids
        partners = keys.flip(1).flatten(0, 1)
        return losses.info_nce(
            queries.flatten(0, 1), partners, self.queue.keys, self.settings.temperature, self.queue.owned_by(ids)
        )

    def after_step(self) -> None:
        follow(self.key_network, self.query_network, self.settings.momentum)
        self.queue.push(*map(all_gather, self._latest))

    def chance(self, batch_size: int) -> float:
        return math.log(1 + self.settings.queue_size)
