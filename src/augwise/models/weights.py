"""Fill a network with weights: all of them or none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from augwise.errors import InputError, listing


class skipping_init(TorchFunctionMode):
    """Linear and convolutional layers that are built inside it get no random weights, so they must be loaded."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.kaiming_uniform_:
            return kwargs["tensor"].detach().zero_()
        return func(*args, **(kwargs or {}))


def misfits(module: nn.Module, weights: Mapping[str, Tensor]) -> str:
    """The keys that keep the weights from fitting; empty if they fit."""
    own = module.state_dict()
    problems = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and weights[key].shape != own[key].shape],
    }
    return "; ".join(f"{kind}: {listing(keys)}" for kind, keys in problems.items() if keys)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: object, remedy: str) -> None:
    if found := misfits(module, weights):
        raise InputError(f"The weights in {source} do not fit the backbone ({found}). {remedy}")
    module.load_state_dict(weights)
