"""Fixed features for the proxy model: how strongly each quarter of a view responds to patches of the data itself."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, normalize, unfold

from augwise.numerics import whitening

_PATCH = 4  # pixels a side
_FILTERS = 64  # each gives eight features
_MOST_PATCHES = 30_000  # enough to whiten by
_WHITENING_FLOOR = 0.01  # so that noise is not stretched
_LOG_FLOOR = 0.05  # keeps the logarithm finite


class PatchFeatures:
    """Whitened patches serve as filters (Coates et al. 2011), rectified in both signs."""

    def __init__(self, views: Tensor, seed: int, device: torch.device) -> None:
        patches = unfold(views, _PATCH, stride=2).transpose(1, 2).flatten(0, 1)
        patches = patches[torch.randperm(len(patches), generator=torch.Generator().manual_seed(seed))[:_MOST_PATCHES]]
        patches = patches - (mean := patches.mean(dim=0))
        covariance = patches.T @ patches / len(patches)
        whitened = whitening(covariance, _WHITENING_FLOOR * covariance.diagonal().mean() + 1e-8, symmetric=True)
        filters = normalize(patches[:_FILTERS] @ whitened) @ whitened
        filters = filters / (patches @ filters.T).std(dim=0).clamp(min=1e-6)[:, None]
        self._filters = filters.view(-1, views.shape[1], _PATCH, _PATCH).to(device, memory_format=torch.channels_last)
        self._shifts = -(filters @ mean).to(device)

    def __call__(self, views: Tensor) -> Tensor:
        """[view, channel, row, column] to [view, feature]."""
        responses = conv2d(views.contiguous(memory_format=torch.channels_last), self._filters, self._shifts, 2, 1)
        # relu(x) and relu(-x) are (|x| + x) / 2 and (|x| - x) / 2, which spares a copy of the responses.
        signed = avg_pool2d(responses, responses.shape[2] // 2)
        absolute = avg_pool2d(responses.abs_(), responses.shape[2] // 2)
        # Under a logarithm a change of contrast is a shift, which a linear encoder can ignore as a network would.
        return torch.cat([absolute + signed, absolute - signed], dim=1).flatten(1).clamp_(min=0).add_(_LOG_FLOOR).log_()
