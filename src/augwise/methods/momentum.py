"""What MoCo and the methods built on it share: a slow copy of the network, and a queue of its keys."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.overrides import TorchFunctionMode

from augwise.device import is_accelerator
from augwise.distributed import all_gather
from augwise.methods.base import Method, MethodSettings, encode
from augwise.models.encoder import Encoder

_MOST_SPLITS = 8  # MoCo's eight devices
_IMAGES_PER_SPLIT = 64  # enough for steady statistics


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
        self.key_network = copy.deepcopy(self.network).requires_grad_(False)
        self.queue = self.build_queue()

    def build_queue(self) -> KeyQueue:
        return KeyQueue(self.settings.queue_size, self.settings.head_dim)

    def queries(self, views: Tensor) -> Tensor:
        """Of every process's images, as are the keys."""
        return self._in_splits(self.network, views, shuffle=False)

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
        slow, fast = (list(network.parameters()) for network in (self.key_network, self.network))
        get_ema_multi_avg_fn(self.settings.momentum)(slow, fast, None)
        self.queue.push(*self._waiting)

    def after_init(self) -> None:
        self.key_network.load_state_dict(self.network.state_dict())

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


# BatchNorm over separate parts of a batch, as if the images were spread over several devices (He et al. 2020).
#
# A query and its key that share BatchNorm statistics can find each other by those alone. Shuffling the keys helps
# only if the statistics are also taken over separate parts.


def in_splits(network: Callable[[Tensor], Tensor], views: Tensor, shuffle: bool, one_pass: bool = False) -> Tensor:
    """[image, view, ...] to [image, view, feature].

    Each part takes a pass of its own. With `one_pass`, parts of equal length share one, which gives the same numbers
    in far fewer calls, at the price of two copies of each BatchNorm's input.
    """
    images, count = views.shape[:2]
    splits = min(max(2, images // _IMAGES_PER_SPLIT), _MOST_SPLITS, max(1, images // 2))
    orders = [torch.randperm(images, device=views.device) for _ in range(count)] if shuffle else []
    by_view = [views[order, view] for view, order in enumerate(orders)] or list(views.unbind(dim=1))
    if one_pass and images % splits == 0:
        with _SplitBatchNorm(count * splits):
            outputs = network(torch.cat(by_view)).chunk(count)
    else:
        outputs = tuple(torch.cat([network(part) for part in view.tensor_split(splits)]) for view in by_view)
    return torch.stack([outputs[view][order.argsort()] for view, order in enumerate(orders)] or outputs, dim=1)


class _SplitBatchNorm(TorchFunctionMode):
    """Lays the parts side by side as channels, so that one BatchNorm takes each part's own statistics."""

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self._shares: dict[float, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return function(*args, **kwargs or {})

    def _normalise(
        self,
        inputs: Tensor,
        *running: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        **rest: Any,
    ) -> Tensor:
        parts, channels, dtype = self.parts, inputs.shape[1], torch.promote_types(inputs.dtype, torch.float32)
        # [part * image, channel, ...] to [image, part * channel, ...], with the channels last in memory.
        wide = inputs.movedim(1, -1).unflatten(0, (parts, -1)).movedim(0, -2).flatten(-2).movedim(-1, 1)
        weight, bias = (None if each is None else each.repeat(parts) for each in (weight, bias))
        means, variances = torch.zeros(2, parts * channels, dtype=dtype, device=inputs.device)
        wide = batch_norm(wide, means, variances, weight, bias, momentum=1.0, **rest)
        if momentum not in self._shares:  # what is left of each part's statistics after the later parts' updates
            self._shares[momentum] = momentum * (1 - momentum) ** torch.arange(
                parts - 1, -1, -1, dtype=dtype, device=inputs.device
            )
        for average, measured in zip(running, (means, variances), strict=True):
            if average is not None:
                average.addmv_(measured.view(parts, channels).T, self._shares[momentum], beta=(1 - momentum) ** parts)
        return wide.movedim(1, -1).unflatten(-1, (parts, channels)).movedim(-2, 0).flatten(0, 1).movedim(-1, 1)
