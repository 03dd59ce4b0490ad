"""ONNX files: traced from torch or built from operators, saved, run, and checked against the module."""

from __future__ import annotations

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn

from augwise.errors import AugwiseError

FLOATS = "images"
Outputs = dict[str, np.ndarray]

# One protobuf message holds 2 GiB, and the graph needs a little of that.
_MOST_BYTES_INSIDE = 2**31 - 2**26
_ROUNDING = 1e-3  # the relative error that float32 leaves after a deep network
_TIMED_RUNS = 5
_ERRORS_ONLY = 3  # of ONNX Runtime's log levels

FLOAT = int(ir.DataType.FLOAT)
DOUBLE = int(ir.DataType.DOUBLE)
INT64 = int(ir.DataType.INT64)


def trace(module: nn.Module, examples: Tensor, outputs: Sequence[str], name: str) -> ir.Model:
    """The module as a graph for any number of images. `name` is for the error."""
    try:
        with _quiet("torch.onnx"), _quiet("onnxscript"), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (examples[:2],),
                input_names=[FLOATS],
                output_names=list(outputs),
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise AugwiseError(f"torch cannot export {name} as ONNX ({cause}). Use augwise.load in Python.") from None
    assert program is not None
    graph = program.model.graph
    parts: list[ir.Graph | ir.Node] = [graph, *graph.all_nodes()]
    for part in parts:  # tracebacks, with the paths of this machine
        part.metadata_props.clear()
        part.doc_string = None
    return program.model


def save(model: ir.Model, path: Path) -> None:
    """Weights that are too large for one file go to `weights_file`."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    ir.save(
        model, path, format="protobuf", external_data=weights_file(path).name if size > _MOST_BYTES_INSIDE else None
    )


def weights_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def bytes_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, weights_file(path)) if file.exists())


class Session:
    """A model of one input, in ONNX Runtime on the CPU."""

    def __init__(self, model: Path | bytes) -> None:
        onnxruntime.disable_telemetry_events()  # for a program that imported it before augwise could turn them off
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERRORS_ONLY
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def __call__(self, batch: np.ndarray) -> Outputs:
        names = [output.name for output in self._session.get_outputs()]
        found = self._session.run(None, {self._session.get_inputs()[0].name: batch})
        return dict(zip(names, found, strict=True))

    def milliseconds(self, image: np.ndarray) -> float:
        """The median time for a batch of this one image."""
        self(image)  # the first run allocates
        seconds = []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            self(image)
            seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds)


def require_agreement(found: Outputs, expected: Mapping[str, Tensor], name: str) -> None:
    """Labels and flags follow from the numbers, and rounding may tip one, so only the numbers are compared."""
    for output, own in expected.items():
        if not own.is_floating_point():
            continue
        error = (torch.from_numpy(found[output]) - own).norm()
        if not error <= _ROUNDING * own.norm():
            raise AugwiseError(f"As ONNX, {name} gives other {output}, so nothing was written. Use augwise.load.")


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class Operators:
    """`op.Gather(x, 0, axis=1)` adds that node to `nodes`, and returns its output.

    An input that is no value of the graph becomes a constant: an int as int64, and a float as float32. None
    leaves out an optional one.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        return partial(self._add, operator)

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value | None) else self._constant(each) for each in inputs]
        name = f"{self._prefix}/{operator}_{len(self.nodes)}"
        node = ir.node(operator, values, attributes, name=name)
        node.outputs[0].name = f"{name}/output"
        self.nodes.append(node)
        return node.outputs[0]

    def _constant(self, value: Any) -> ir.Value:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        return self._add("Constant", value=ir.tensor(array))
