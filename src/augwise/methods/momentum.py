"""What MoCo and the methods built on it share: a slow copy of the network, and a queue of its keys."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from augwise.device import is_accelerator
from augwise.distributed import all_gather
from augwise.methods.base import Method, MethodSettings, encode
from augwise.methods.split_batch_norm import in_splits
from augwise.models.encoder import Encoder


class MomentumSettings(MethodSettings):
    temperature: float = 0.1
    queue_size: int = 4096
    momentum: float = 0.99


class MomentumMethod(Method):
    settings: MomentumSettings
    sgd_lr = 0.08
    tiny_defaults: ClassVar = {"temperature": 0.2, "head_width": 256, "queue_size": 1024, "momentum": 0.95}

    def __init__(self, encoder: Encoder, settings: MomentumSettings) -> None:
        super().__init__(encoder, settings)
        self.key_network = copy.deepcopy(self.query_network).requires_grad_(False)
        self.queue = self.build_queue()

    def build_queue(self) -> KeyQueue:
        return KeyQueue(self.settings.queue_size, self.settings.head_dim)

    @property
    def query_network(self) -> nn.Sequential:
        return nn.Sequential(self.encoder, self.projector)

    def queries(self, views: Tensor) -> Tensor:
        """Of every process's images, as are the keys."""
        return self._in_splits(self.query_network, views, shuffle=False)

    @torch.no_grad()
    def keys(self, views: Tensor) -> Tensor:
        return self._in_splits(self.key_network, views, shuffle=True)

    def _in_splits(self, network: nn.Sequential, views: Tensor, shuffle: bool) -> Tensor:
        one_pass = is_accelerator(views.device) and self.micro_batch is None
        return all_gather(in_splits(partial(self._through, network), views, shuffle, one_pass))

    def _through(self, network: nn.Sequential, views: Tensor) -> Tensor:
        encoder, projector = network
        return projector(encode(encoder, views[:, None], self.micro_batch))

    def enqueue_after_step(self, keys: Tensor, ids: Tensor) -> None:
        self._waiting = keys, ids

    @torch.no_grad()
    def after_step(self) -> None:
        slow, fast = (list(network.parameters()) for network in (self.key_network, self.query_network))
        get_ema_multi_avg_fn(self.settings.momentum)(slow, fast, None)
        self.queue.push(*self._waiting)

    def after_init(self) -> None:
        self.key_network.load_state_dict(self.query_network.state_dict())

    def chance(self, batch_size: int) -> float:
        return math.log(1 + self.settings.queue_size)


class KeyQueue(nn.Module):
    """A ring of the latest keys, of any length, that knows which image each came from."""

    keys: Tensor
    owners: Tensor
    position: Tensor

    def __init__(self, length: int, *shape: int) -> None:
        super().__init__()
        self.register_buffer("keys", normalize(torch.randn(length, *shape), dim=-1))
        self.register_buffer("owners", torch.full((length,), -1))
        self.register_buffer("position", torch.tensor(0))

    def owned_by(self, ids: Tensor) -> Tensor:
        """[image, entry]: an image's own old keys are no negatives."""
        return ids[:, None] == self.owners

    def push(self, keys: Tensor, ids: Tensor) -> None:
        length = len(self.keys)
        keys, ids = keys[-length:], ids[-length:]
        slots = (self.position + torch.arange(len(keys), device=keys.device)) % length
        self.keys[slots] = normalize(keys.float(), dim=-1)
        self.owners[slots] = ids
        self.position.add_(len(keys)).remainder_(length)
