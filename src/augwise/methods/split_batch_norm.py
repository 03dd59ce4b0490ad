"""BatchNorm over separate parts of a batch, as if the images were spread over several devices (He et al. 2020).

A query and its key that share BatchNorm statistics can find each other by those alone. Shuffling the keys helps
only if the statistics are also taken over separate parts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

_MOST_SPLITS = 8  # MoCo's eight devices
_IMAGES_PER_SPLIT = 64  # enough for steady statistics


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
