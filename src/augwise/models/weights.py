"""A network's weights under names that last, and filling a network with weights: all of them or none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from augwise.errors import InputError, listing

Weights = dict[str, Tensor]


class ForeignNames(nn.Module, ABC):
    """A module of a library that renames its parameters from one version to the next."""

    @abstractmethod
    def published_weights(self) -> Weights:
        """Under the names that every version reads."""

    @abstractmethod
    def released_weights(self, later: bool) -> Weights:
        """As format version 2 stored them, under an early or a `later` version of the library."""

    @abstractmethod
    def with_own_names(self, weights: Weights) -> Weights:
        """From any of those to the names of `state_dict`."""


class skipping_init(TorchFunctionMode):
    """Linear and convolutional layers that are built inside it get no random weights, so they must be loaded."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.kaiming_uniform_:
            return kwargs["tensor"].detach().zero_()
        return func(*args, **(kwargs or {}))


def published_weights(module: nn.Module) -> Weights:
    """The state dict, with names that do not depend on the version of any library."""
    return _renamed(module, module.state_dict(), lambda part, _: part.published_weights())


def every_spelling(module: nn.Module) -> Iterator[Weights]:
    """The state dict in each form that a stored fingerprint may be of, today's first."""
    yield published_weights(module)
    if any(isinstance(part, ForeignNames) for part in module.modules()):
        yield module.state_dict()
        yield _renamed(module, module.state_dict(), lambda part, _: part.released_weights(later=False))
        yield _renamed(module, module.state_dict(), lambda part, _: part.released_weights(later=True))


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
    weights = _renamed(module, weights, lambda part, own: part.with_own_names(own))
    if found := misfits(module, weights):
        raise InputError(f"The weights in {source} do not fit the backbone ({found}). {remedy}")
    module.load_state_dict(weights)


def _renamed(
    module: nn.Module, weights: Mapping[str, Tensor], rename: Callable[[ForeignNames, Weights], Weights]
) -> Weights:
    """The weights of each foreign part of the module are replaced by what `rename` makes of them."""
    renamed = dict(weights)
    for path, part in module.named_modules():
        if isinstance(part, ForeignNames):
            prefix = f"{path}." if path else ""
            own = {name.removeprefix(prefix): renamed.pop(name) for name in list(renamed) if name.startswith(prefix)}
            renamed |= {prefix + name: tensor for name, tensor in rename(part, own).items()}
    return renamed
