"""A module or function of the user's own, from floats 0..1 to features.

Its class cannot be stored without pickling it. So it is saved as the list of torch operators that it calls, which
loads anywhere and can be embedded with, though not trained further.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from augwise.errors import InputError
from augwise.models.backbones.base import Backbone
from augwise.models.spec import EncoderSpec

PREFIX = "module:"
Function = Callable[[Tensor], Any]
_ARITHMETIC = {name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv")}
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


def module_spec(model: Function, channels: int, size: int, stored_side: int) -> EncoderSpec:
    return EncoderSpec(
        backbone=PREFIX + getattr(model, "__name__", type(model).__name__),
        channels=channels,
        size=size,
        stored_side=stored_side,
        frame="whole",
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
    )


class Wrapped(nn.Module):
    """It works on a copy of a module, and gives one flat tensor whatever that returns."""

    def __init__(self, model: Function) -> None:
        super().__init__()
        # A function's weights cannot be moved or copied: inside a lambda they never are, and it is given CPU tensors.
        self.model = copy.deepcopy(model) if isinstance(model, nn.Module) else lambda images: model(images)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images if isinstance(self.model, nn.Module) else images.cpu())
        output = getattr(output, "pooler_output", output)
        if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != images.shape[:1]:
            shape = getattr(output, "shape", None)
            found = f"a {type(output).__name__}" if shape is None else f"shape {list(shape)}"
            raise InputError(f"For {len(images)} images the model returned {found}. Return a tensor or an array [N,D].")
        return torch.as_tensor(output).reshape(images.shape[0], -1).to(images.device)


class ModuleBackbone(Backbone):
    @classmethod
    def builds(cls, name: str) -> bool:
        return name.startswith(PREFIX)

    def build(self, spec: EncoderSpec, pretrained: bool = False) -> nn.Module:
        if not spec.architecture:
            raise InputError(f"This run trains a {self.name.removeprefix(PREFIX)}. Pass that module to it again.")
        return _Replay(**spec.architecture)

    def cacheable(self, network: nn.Module) -> bool:
        return isinstance(network, _Replay)

    def stored(self, spec: EncoderSpec, network: nn.Module) -> tuple[EncoderSpec, dict[str, Tensor]]:
        if isinstance(network, _Replay):
            return super().stored(spec, network)
        example = torch.zeros(2, spec.channels, spec.size, spec.size)
        try:
            program = torch.export.export(
                copy.deepcopy(network).cpu().eval(), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
            )
            graph = program.module(check_guards=False)
            nodes = list(graph.graph.nodes)
            steps = [[node.name, node.op, *_encoded([_name_of(node), node.args, node.kwargs])] for node in nodes]
            tensors = {node.target: operator.attrgetter(node.target)(graph) for node in nodes if node.op == "get_attr"}
            shapes = {name: _encoded([tensor.shape, tensor.dtype]) for name, tensor in tensors.items()}
        except Exception as error:  # tracing fails in many ways
            raise InputError(
                f"{self.name} cannot be saved, as torch.export cannot follow it ({str(error).splitlines()[0]}). "
                "Take any branch on the data out of its forward, or give a timm or transformers model."
            ) from None
        return spec.model_copy(update={"architecture": {"steps": steps, "shapes": shapes}}), tensors


def _name_of(node: torch.fx.Node) -> str:
    if node.op != "call_function":
        return str(node.target)
    name = str(node.target) if str(node.target).startswith("aten.") else getattr(node.target, "__name__", "")
    _operator(name)
    return name


def _operator(name: str) -> Callable[..., Any]:
    if name in _ARITHMETIC:
        return _ARITHMETIC[name]
    if not name.startswith("aten.") or "file" in name or "__" in name:
        raise InputError(f"The model calls '{name}', which is no torch operator on tensors. Give another model.")
    return operator.attrgetter(name)(torch.ops)


def _encoded(value: Any) -> Any:
    """As JSON."""
    if isinstance(value, list | tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, dict):
        return {"keywords": {key: _encoded(item) for key, item in value.items()}}
    if isinstance(value, torch.fx.Node):
        return {"result": value.name}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    return {"result": "<device>"} if isinstance(value, torch.device) else value


def _decoded(value: Any, results: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, results) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "keywords":
        return {key: _decoded(item, results) for key, item in content.items()}
    return results[content] if kind == "result" else float(content) if kind == "float" else getattr(torch, content)


class _Replay(nn.Module):
    """The stored operators. Its state dict has the original's names, under `model`."""

    def __init__(self, steps: list[list[Any]], shapes: dict[str, Any]) -> None:
        super().__init__()
        self._steps = steps
        for name, stored in shapes.items():
            *path, last = name.split(".")
            owner: nn.Module = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Module())
                owner = owner.get_submodule(step)
            shape, dtype = _decoded(stored, {})
            owner.register_buffer(last, torch.zeros(shape, dtype=dtype))

    def forward(self, images: Tensor) -> Tensor:
        results: dict[str, Any] = {"<device>": images.device}
        for name, kind, target, arguments, keywords in self._steps:
            if kind == "placeholder":
                results[name] = images.contiguous()
            elif kind == "get_attr":
                results[name] = self.get_buffer(target)
            elif kind == "call_function":
                results[name] = _operator(target)(*_decoded(arguments, results), **_decoded(keywords, results))
        return _decoded(self._steps[-1][3], results)[0][0]
