"""ONNX operators as Python calls, for the parts of a graph that torch does not trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnxscript import ir

FLOAT = int(ir.DataType.FLOAT)
DOUBLE = int(ir.DataType.DOUBLE)
INT64 = int(ir.DataType.INT64)


class Operators:
    """`op.Gather(x, 0, axis=1)` adds that node to `nodes`, and returns its output.

    An input that is no value of the graph becomes a constant: an int as int64, and a float as float32.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return partial(self._add, operator)

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        node = ir.node(operator, values, attributes, name=name)
        node.outputs[0].name = f"{name}/output"
        self.nodes.append(node)
        return node.outputs[0]

    def _constant(self, value: Any) -> ir.Value:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        return self._add("Constant", value=ir.tensor(array))
