"""The end of a segmenter's ONNX file: from probabilities to a mask of the input's size, and the classes' areas."""

from __future__ import annotations

import numpy as np
from onnxscript import ir

from augwise.exporting.onnx_file import FLOAT, Operators
from augwise.exporting.preprocessing import PIXELS, ignored_mask
from augwise.segmentation.masks import UNMARKED
from augwise.segmentation.segmenter import SegmenterInfo

MASK = "mask"
OUTPUTS = (MASK, "areas", "unfamiliar")


def give_masks(model: ir.Model, info: SegmenterInfo) -> None:
    """`mask_of`, in place of the model's first output."""
    op = Operators("mask")
    graph = model.graph
    given, probabilities = graph.inputs[0], graph.outputs[0]
    axes = (1, 2) if given.name == PIXELS else (2, 3)
    shape = op.Gather(op.Shape(given), axes)
    sizes = op.Concat(op.Shape(probabilities, end=2), shape, axis=0)
    enlarged = op.Resize(probabilities, None, None, sizes, mode="linear")
    numbers = op.ArgMax(enlarged, axis=1, keepdims=0)
    if info.reading.ignore:
        ignored = ignored_mask(op, info.reading.ignore, [op.Gather(shape, 0), op.Gather(shape, 1)])
        numbers = op.Where(op.Greater(ignored, 0.0), UNMARKED, numbers)

    classes = np.arange(len(info.legend.names))
    is_class = op.Cast(op.Equal(op.Unsqueeze(numbers, [1]), classes[:, None, None]), to=FLOAT)
    pixels = op.ReduceSum(op.ReduceSum(is_class, [3], keepdims=0), [2], keepdims=0)
    areas = op.Div(pixels, op.ReduceSum(pixels, [1]))
    values = info.legend.value_table
    mask = op.Gather(values, numbers)

    mask.name, areas.name = OUTPUTS[:2]
    mask.dtype, areas.dtype = ir.DataType.from_numpy(values.dtype), ir.DataType.FLOAT
    mask.shape = ir.Shape(["batch", "height", "width"])
    areas.shape = ir.Shape(["batch", len(classes)])
    graph.extend(op.nodes)
    graph.outputs[0] = areas
    graph.outputs.insert(0, mask)
