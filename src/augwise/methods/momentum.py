"""The parts that momentum methods share: a slow copy, a queue of keys, and BatchNorm in splits."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

_MOST_SPLITS, _IMAGES_PER_SPLIT = 8, 64


def frozen_copy(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(slow: nn.Module, fast: nn.Module, momentum: float) -> None:
    for own, leading in zip(slow.parameters(), fast.parameters(), strict=True):
        own.lerp_(leading, 1 - momentum)


def in_splits(network: nn.Module, views: Tensor, shuffle: bool) -> Tensor:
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

    def __init__(self, length: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("keys", normalize(torch.randn(length, dim)))
        self.register_buffer("owners", torch.full((length,), -1))
        self.register_buffer("position", torch.tensor(0))

    def owned_by(self, ids: Tensor) -> Tensor:
        """[image, entry]: an image's own old keys are no negatives."""
        return ids[:, None] == self.owners

    def push(self, keys: Tensor, ids: Tensor) -> None:
        length = len(self.keys)
        keys, ids = keys[-length:], ids[-length:]
        slots = (self.position + torch.arange(len(keys), device=keys.device)) % length
        self.keys[slots] = normalize(keys.float())
        self.owners[slots] = ids
        self.position.add_(len(keys)).remainder_(length)
