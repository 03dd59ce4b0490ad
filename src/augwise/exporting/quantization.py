"""An ONNX model in 8-bit integers, calibrated on the user's images.

A transformer's linear layers are quantised as in SmoothQuant (Xiao et al., 2023), with a scale for each token.
A convolutional network goes through ONNX Runtime's static quantisation. Either way no scale is shared across a batch,
so an image gets the same answer whatever lies beside it.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxscript import ir

from augwise.errors import InputError
from augwise.exporting.onnx_file import FLOATS, Session, save, weights_file
from augwise.exporting.operators import FLOAT, Operators

# Without VNNI, x86 adds pairs of products in 16 bits, which weights of the full 8 bits would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT = 127
_INPUT_ZERO = np.uint8(128)
# The share of a channel's size that is moved from a layer's inputs into its weights.
_SMOOTHING = 0.5
_TINY = 1e-8


def quantise(source: Path, target: Path, batches: Sequence[np.ndarray], share: float) -> None:
    """Quantise the last `share` of the layers. `source` takes floats, and `batches` are such inputs."""
    model = ir.load(source)
    linear = _linear_layers(model)
    convolutions = [node for node in model.graph if node.op_type == "Conv"]
    if _weight_count(linear) <= _weight_count(convolutions):
        _quantise_convolutions(source, target, batches, _last(_convolutional_nodes(model), share))
        return
    means, peaks = _input_statistics(source, target, batches)
    for node, mean, peak in _last(list(zip(linear, means, peaks, strict=True)), share):
        _quantise_linear(model.graph, node, mean, peak)
    save(model, target)


def _last(layers: list[Any], share: float) -> list[Any]:
    return layers[int(len(layers) * (1 - share)) :]


def _linear_layers(model: ir.Model) -> list[ir.Node]:
    """Those that multiply tokens [N,T,C] by a matrix of weights."""
    layers = []
    for node in model.graph:
        if node.op_type == "MatMul":
            tokens, weights = node.inputs
            assert tokens is not None and weights is not None
            if weights.is_initializer() and _rank(weights) == 2 and _rank(tokens) == 3:
                layers.append(node)
    return layers


def _rank(value: ir.Value) -> int:
    return 0 if value.shape is None else len(value.shape)


def _weight_count(nodes: Sequence[ir.Node]) -> int:
    weights = [node.inputs[1] for node in nodes]
    return sum(each.const_value.size for each in weights if each is not None and each.const_value is not None)


def _input_statistics(
    source: Path, scratch: Path, batches: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each linear layer, each input channel's mean, and the furthest that it lies from that."""
    model = ir.load(source)
    op = Operators("statistics")
    outputs = []
    for node in _linear_layers(model):
        reductions = [reduce(node.inputs[0], [0, 1]) for reduce in (op.ReduceMean, op.ReduceMin, op.ReduceMax)]
        outputs.append(op.Concat(*reductions, axis=0))
        outputs[-1].dtype = ir.DataType.FLOAT
    model.graph.extend(op.nodes)
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    save(model, scratch)

    session = Session(scratch)
    runs = [list(session(batch).values()) for batch in batches]
    means = []
    peaks = []
    for of_layer in zip(*runs, strict=True):
        batch_means, lowest, highest = np.stack(of_layer, axis=1)[:, :, 0]
        mean = batch_means.mean(axis=0)
        means.append(mean)
        peaks.append(np.maximum(highest.max(axis=0) - mean, mean - lowest.min(axis=0)))
    return means, peaks


def _quantise_linear(graph: ir.Graph, node: ir.Node, mean: np.ndarray, peak: np.ndarray) -> None:
    tokens, stored = node.inputs
    assert stored is not None and stored.const_value is not None
    weights = stored.const_value.numpy()

    # A few input channels are far larger than the rest. Their weights take over some of that size.
    smoothing = (peak + _TINY) ** _SMOOTHING / (np.abs(weights).max(axis=1) + _TINY) ** (1 - _SMOOTHING)
    smoothed = weights * smoothing[:, None]
    weight_steps = np.abs(smoothed).max(axis=0) / _LARGEST_WEIGHT + _TINY
    integers = np.rint(smoothed / weight_steps).astype(np.int8)

    op = Operators(f"int8/{node.name}")
    inputs = op.Mul(op.Sub(tokens, mean), 1 / smoothing)
    token_steps = op.Add(op.Div(op.ReduceMax(op.Abs(inputs), [2]), float(_LARGEST_INPUT)), _TINY)
    quantised = op.QuantizeLinear(op.Div(inputs, token_steps), 1.0, _INPUT_ZERO)
    replacement = ir.Value(name=f"{node.name}/int8", const_value=ir.tensor(integers))
    replacement.dtype = ir.DataType.INT8
    replacement.shape = stored.shape
    graph.register_initializer(replacement)
    sums = op.Mul(op.Cast(op.MatMulInteger(quantised, replacement, _INPUT_ZERO), to=FLOAT), weight_steps)
    result = op.Add(op.Mul(sums, token_steps), mean @ weights)

    graph.insert_before(node, op.nodes)
    ir.convenience.replace_all_uses_with(node.outputs[0], result)
    graph.remove(node, safe=True)
    if not stored.uses():
        del graph.initializers[str(stored.name)]


def _quantise_convolutions(source: Path, target: Path, batches: Sequence[np.ndarray], nodes: list[str]) -> None:
    from onnxruntime import quantization

    if not nodes:  # it would take that to mean all
        raise InputError("This model has no layers that --int8 can quantise. Leave it out.")

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(batches)

        def get_next(self) -> Any:
            batch = next(self.remaining, None)
            return None if batch is None else {FLOATS: batch}

    logging.disable(logging.WARNING)  # it advises steps that tracing has taken already
    try:
        quantization.quantize_static(
            source,
            target,
            Reader(),
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            use_external_data_format=weights_file(source).exists(),
        )
    finally:
        logging.disable(logging.NOTSET)


def _convolutional_nodes(model: ir.Model) -> list[str]:
    """Convolutions, and what joins them. The first sees the image itself, and costs little."""
    names = []
    downstream: set[ir.Node | None] = set()
    for node in model.graph:
        fed = [each is not None and each.producer() in downstream for each in node.inputs]
        joins = node.op_type in ("Relu", "Clip", "MaxPool") and fed[0]
        if node.op_type == "Conv" or joins or (node.op_type == "Add" and all(fed)):
            downstream.add(node)
            names.append(str(node.name))
    return names[1:]
