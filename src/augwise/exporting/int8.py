"""--int8: quantise on some of the user's images, and keep the result only if it labels the others alike.

A transformer's linear layers are quantised as in SmoothQuant (Xiao et al., 2023), with a scale for each token.
A convolutional network goes through ONNX Runtime's static quantisation. Either way no scale is shared across a batch,
so an image gets the same answer whatever lies beside it.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxscript import ir

from augwise.data.catalog import Catalog
from augwise.embeddings.embedder import images_for
from augwise.errors import AugwiseError, InputError
from augwise.exporting.onnx_file import FLOAT, FLOATS, Operators, Session, bytes_of, save, weights_file
from augwise.exporting.shipped import Int8, Shipped
from augwise.progress import Progress

_LEAST_AGREEMENT = 0.99
# The shares of the layers that are tried in turn. The first layers stay floats, as their errors grow the most.
_SHARES = (1.0, 0.75, 0.5, 0.25)
_MOST_IMAGES = 750
_FEWEST_IMAGES = 20
_CALIBRATED_SHARE = 1 / 3  # these images set the ranges and choose the share, and the rest only judge
_IMAGES_FOR_RANGES = 32  # more leave the ranges as they are
_BATCH_SIZE = 4
# To be worth its errors, the file must be this many times as fast as the float file, or as small.
_LEAST_GAIN = 1.25
# Without VNNI, x86 adds pairs of products in 16 bits, which weights of the full 8 bits would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT = 127
_INPUT_ZERO = np.uint8(128)
# The share of a channel's size that is moved from a layer's inputs into its weights.
_SMOOTHING = 0.5
_SAME_VALUE = 0.1  # a number counts as kept if it moves by less than this share of its interval
_TINY = 1e-8


class Calibration:
    """A random sample of DATA, in two parts."""

    def __init__(self, catalog: Catalog, shipped: Shipped, progress: Progress) -> None:
        random = np.random.default_rng(0)
        sample = np.sort(random.permutation(len(catalog.ids))[:_MOST_IMAGES])
        self._images = images_for(shipped.spec, catalog.subset(sample.tolist()), progress)
        self._shipped = shipped
        self._progress = progress

        distinct = random.permutation(np.unique(self._images.keys, return_index=True)[1])
        if len(distinct) < _FEWEST_IMAGES:
            raise InputError(
                f"--int8 needs at least {_FEWEST_IMAGES} different images, and {catalog.name} has {len(distinct)}. "
                "Give a few hundred. They need no labels."
            )
        self._calibrated, self._left_out = np.split(distinct, [math.ceil(_CALIBRATED_SHARE * len(distinct))])

    def quantise(self, source: Path, target: Path) -> Int8:
        """Both files take floats."""
        floats = Session(source)
        share = self._quantise_what_is_safe(floats, source, target)
        integers = Session(target)

        count = len(self._left_out)
        expected = self._labels(floats, self._left_out, "Checking floats")
        agreeing = _count_equal(self._labels(integers, self._left_out, "Checking int8"), expected)
        if agreeing < _LEAST_AGREEMENT * count:
            raise AugwiseError(
                f"With {share:.0%} of the layers in int8, {agreeing} of {count} images ({agreeing / count:.1%}) keep "
                f"the float file's label, and {_LEAST_AGREEMENT:.0%} must. Nothing was written. Leave out --int8. "
                "For a faster file, fit the classifier with a smaller --size."
            )
        if count < 1 / (1 - _LEAST_AGREEMENT):
            self._progress.notice(
                "few-compared", f"Only {count} images were compared, too few to show 99%. Give a few hundred."
            )

        image = self._views(self._left_out[:1])
        speedup = floats.milliseconds(image) / integers.milliseconds(image)
        size = bytes_of(target) / bytes_of(source)
        gained = max(speedup, 1 / size) >= _LEAST_GAIN
        if not gained:
            self._progress.notice(
                "int8-no-gain",
                f"Nothing was gained by --int8: the file has {size:.0%} of the float file's size, and runs at "
                f"{speedup:.2f} times its speed on this machine. Export again without it.",
            )
        return Int8(
            layers=share,
            calibration_images=len(self._calibrated),
            images=count,
            agreement=agreeing / count,
            speedup=speedup,
            size=size,
            gained=gained,
        )

    def _quantise_what_is_safe(self, floats: Session, source: Path, target: Path) -> float:
        """Write the largest share of layers that keeps the calibration images' labels, or else the smallest."""
        batches = [self._views(part) for part in _batches(self._calibrated[:_IMAGES_FOR_RANGES])]
        expected = self._labels(floats, self._calibrated, "Calibrating")
        for share in _SHARES[:-1]:
            _quantise(source, target, batches, share)
            found = self._labels(Session(target), self._calibrated, f"Trying {share:.0%} in int8")
            # Half of the allowance is kept for chance, since the other images must pass too.
            if _count_equal(found, expected) >= (1 + _LEAST_AGREEMENT) / 2 * len(expected):
                return share
        _quantise(source, target, batches, _SHARES[-1])
        return _SHARES[-1]

    def _labels(self, session: Session, indices: np.ndarray, task: str) -> np.ndarray:
        labels = []
        with self._progress.task(task, len(indices)) as advance:
            for part in _batches(indices):
                labels.append(_answers(session(self._views(part))))
                advance(len(part))
        return np.concatenate(labels)

    def _views(self, indices: np.ndarray) -> np.ndarray:
        return self._shipped.views(self._images.batch(indices)).contiguous().numpy()


def _batches(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[first : first + _BATCH_SIZE] for first in range(0, len(indices), _BATCH_SIZE)]


def _answers(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The labels, or else floats [image, (value, the width of its interval)]."""
    if "label" in outputs:
        return outputs["label"]
    return np.column_stack([outputs["value"], outputs["high"] - outputs["low"]])


def _count_equal(found: np.ndarray, expected: np.ndarray) -> int:
    """With several findings, an image counts if all of them are equal."""
    if expected.dtype.kind == "f":
        return int((np.abs(found[:, 0] - expected[:, 0]) <= _SAME_VALUE * expected[:, 1]).sum())
    return int((found == expected).reshape(len(expected), -1).all(axis=1).sum())


def _quantise(source: Path, target: Path, batches: Sequence[np.ndarray], share: float) -> None:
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
