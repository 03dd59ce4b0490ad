"""What momentum methods share: a slow copy of the network, a queue of its keys, and BatchNorm in splits."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.distributed import all_gather
from augwise.methods.base import Method, MethodSettings
from augwise.methods.micro_batches import encode
from augwise.models.encoder import Encoder

_MOST_SPLITS, _IMAGES_PER_SPLIT = 8, 64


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
        return all_gather(in_splits(partial(self._through, self.query_network), views, shuffle=False))

    @torch.no_grad()
    def keys(self, views: Tensor) -> Tensor:
        return all_gather(in_splits(partial(self._through, self.key_network), views, shuffle=True))

    def _through(self, network: nn.Sequential, views: Tensor) -> Tensor:
        encoder, projector = network
        return projector(encode(encoder, views[:, None], self.micro_batch))

    def enqueue_after_step(self, keys: Tensor, ids: Tensor) -> None:
        self._waiting = keys, ids

    @torch.no_grad()
    def after_step(self) -> None:
        for slow, fast in zip(self.key_network.parameters(), self.query_network.parameters(), strict=True):
            slow.lerp_(fast, 1 - self.settings.momentum)
        self.queue.push(*self._waiting)

    def after_init(self) -> None:
        self.key_network.load_state_dict(self.query_network.state_dict())

    def chance(self, batch_size: int) -> float:
        return math.log(1 + self.settings.queue_size)


def in_splits(network: Callable[[Tensor], Tensor], views: Tensor, shuffle: bool) -> Tensor:
    """[image, view, ...] to [image, view, feature], as if the images were spread over several devices.

    A query and its key that share BatchNorm statistics can find each other by those alone. Shuffling
    helps only if the statistics are also taken over separate parts of the batch.
    """
    images = len(views)
    splits = min(max(2, images // _IMAGES_PER_SPLIT), _MOST_SPLITS, max(1, images // 2))
    outputs = []
    for view in views.unbind(dim=1):
        order = torch.randperm(images, device=view.device) if shuffle else None
        parts = (view if order is None else view[order]).tensor_split(splits)
        output = torch.cat([network(part) for part in parts])
        outputs.append(output if order is None else output[order.argsort()])
    return torch.stack(outputs, dim=1)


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
