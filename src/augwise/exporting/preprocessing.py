"""From a decoded image of any size to an encoder's input, as ONNX operators.

These are the steps that `predict` takes: no-data, shrinking to the stored size, channels, value range and framing.
Resizing is spelt out as weighted sums, because runtimes differ in what their Resize does, and some never antialias.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnxscript import ir

from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import LEAST_MEASURED, MAX_ELONGATION, USUAL_FILL
from augwise.data.pixels import FLOAT_OVERSHOOT, WHITES, with_channels
from augwise.data.reading import Reading
from augwise.data.region import Region
from augwise.errors import InputError, unknown
from augwise.exporting.onnx_file import DOUBLE, FLOAT, INT64, Operators
from augwise.models.framing import LONGEST_RATIO, ONE_SQUARE, Framing
from augwise.models.spec import EncoderSpec

Sizes = tuple[int, int]  # the height and width that the model takes

PIXELS = "pixels"
DTYPES = ("uint8", "uint16", "float32")
# A pixel of the shrunk image has no data if less than this share of its sources has.
_LEAST_MEASURED_SHARE = 0.5
# A range that ends below this is one of floats, such as reflectances.
_LEAST_INTEGER_RANGE = 16


@dataclass(frozen=True)
class PixelInput:
    """The decoded images that a file takes, as [N, height, width, channels]."""

    dtype: str
    channels: int
    bgr: bool = False

    @classmethod
    def of(cls, spec: EncoderSpec, dtype: str | None = None, bgr: bool = False) -> PixelInput:
        """Like the files that the model was fitted on, unless another `dtype` is asked for."""
        reading = spec.reading or Reading()
        channels = max(reading.channels, default=spec.channels)
        if dtype is not None and dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
        if bgr and channels != 3:
            raise InputError(f"--bgr is for images of 3 channels, and these have {channels}. Leave it out.")
        return cls(dtype or reading.dtype or _dtype_from_range(spec), channels, bgr)

    def arranged(self, image: np.ndarray) -> np.ndarray:
        """A batch of this one image, which is [height, width, channels] in RGB order."""
        return np.ascontiguousarray(image[None, ..., ::-1] if self.bgr else image[None], self.dtype)


def _dtype_from_range(spec: EncoderSpec) -> str:
    """A classifier of format version 2 does not say."""
    if spec.value_range is None:
        return "uint8"
    integers = min(spec.value_range.low) >= 0 and _LEAST_INTEGER_RANGE <= max(spec.value_range.high) <= 2**16
    return "uint16" if integers else "float32"


def take_pixels(model: ir.Model, spec: EncoderSpec, given: PixelInput, sizes: Sizes) -> None:
    """Put the preprocessing in front of a model that takes floats."""
    op = Operators("preprocessing")
    pixels = _input(given)
    floats = _prepared(op, pixels, spec, given, sizes)
    graph = model.graph
    graph.insert_before(graph[0], op.nodes)
    floats.type = graph.inputs[0].type
    floats.shape = graph.inputs[0].shape
    ir.convenience.replace_all_uses_with(graph.inputs[0], floats)
    graph.inputs[0] = pixels


def preprocessing_alone(spec: EncoderSpec, given: PixelInput, sizes: Sizes) -> bytes:
    """A model from pixels to the floats that the encoder takes."""
    op = Operators("preprocessing")
    pixels = _input(given)
    floats = _prepared(op, pixels, spec, given, sizes)
    floats.dtype = ir.DataType.FLOAT
    graph = ir.Graph([pixels], [floats], nodes=op.nodes, opset_imports={"": 18}, name="preprocessing")
    return ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()


def _input(given: PixelInput) -> ir.Value:
    dtype = ir.DataType.from_numpy(np.dtype(given.dtype))
    return ir.Value(
        name=PIXELS, type=ir.TensorType(dtype), shape=ir.Shape(["batch", "height", "width", given.channels])
    )


def _prepared(op: Operators, pixels: ir.Value, spec: EncoderSpec, given: PixelInput, sizes: Sizes) -> ir.Value:
    """Floats 0..1 [N,C,*sizes]."""
    shape = [op.Gather(op.Shape(pixels), axis) for axis in (1, 2)]
    stored = _stored_shape(op, shape, spec.stored_side)
    shrinking = [_Axis(0, length, kept, 0, kept) for length, kept in zip(shape, stored, strict=True)]

    raw, measured = _without_fill(op, op.Cast(pixels, to=FLOAT), spec, given)  # TensorRT only casts integers
    if spec.ignore:
        raw, measured = _blanked(op, raw, measured, ignored_mask(op, spec.ignore, shape), given)
    if given.dtype == "uint8" and given.channels == 3:
        image = _shrunk_as_rgb(op, raw, shrinking)
    elif measured is None:
        image = op.Round(_resized(op, raw, shrinking, _TRIANGLE))
    else:
        measured = _resized(op, measured, shrinking, _TRIANGLE)
        image = op.Div(_resized(op, raw, shrinking, _TRIANGLE), op.Max(measured, _LEAST_MEASURED_SHARE))

    mixing = with_channels(np.eye(given.channels, dtype=np.float32)[None], spec.channels)[0]
    mixing = np.ascontiguousarray(mixing[::-1] if given.bgr else mixing)
    image = op.MatMul(image, mixing)
    if given.channels > spec.channels and given.dtype != "float32":
        image = op.Round(image)

    image = op.Clip(_through_range(op, image, raw, spec, given), 0.0, 1.0)
    if measured is not None:
        missing = op.Cast(op.Less(measured, _LEAST_MEASURED_SHARE), to=FLOAT)
        image = op.Where(op.Greater(op.MatMul(missing, mixing), 0.0), 0.0, image)

    framing = spec.framing
    if framing.squares != ONE_SQUARE:
        image = _as_strip(op, image, stored, sizes)
    elif framing.interpolation == "bilinear":
        image = _resized(op, image, _cropped_and_resized(op, stored, framing, sizes), _TRIANGLE)
    else:
        image = _resized(op, image, _resized_and_cropped(op, stored, framing, sizes), _CUBIC)
    image = op.Clip(op.Transpose(image, perm=[0, 3, 1, 2]), 0.0, 1.0)
    return op.Reshape(image, [0, spec.channels, *sizes])  # so that a compiler knows the sizes


def _without_fill(
    op: Operators, raw: ir.Value, spec: EncoderSpec, given: PixelInput
) -> tuple[ir.Value, ir.Value | None]:
    """The pixels with 0 for no-data; and, if some may have none, 1 where they were measured."""
    reading = spec.reading or Reading()
    asked = ReadChoices.parse(reading.choices).nodata
    fill = reading.nodata if asked is None else asked
    if given.dtype != "float32" and fill in (None, "none"):
        return raw, None
    measured = op.Less(op.Abs(raw), np.inf if fill == "none" else -LEAST_MEASURED)  # false for NaN too
    if fill != "none":
        measured = op.And(measured, op.Not(op.Equal(raw, float(USUAL_FILL if fill is None else fill))))
    if given.dtype == "uint8":  # in one channel alone the value is a saturated colour
        return op.Mul(raw, op.ReduceMax(op.Cast(measured, to=FLOAT), [3])), None
    return op.Where(measured, raw, 0.0), op.Cast(measured, to=FLOAT)


def ignored_mask(op: Operators, region: Region, shape: list[ir.Value]) -> ir.Value:
    """`Region.mask`, as floats. Equal rows and equal columns are stored once, so a box takes next to no room."""
    cells = region.ignored
    places = []
    for axis, length in enumerate(shape):
        starts = np.r_[True, np.diff(cells, axis=axis).any(axis=1 - axis)]
        cells = cells.compress(starts, axis)
        middles = op.Add(op.Mul(op.Range(0, length, 1), 2), 1)
        places.append(op.Gather(starts.cumsum() - 1, op.Div(op.Mul(middles, len(starts)), op.Mul(length, 2))))
    return op.Gather(op.Gather(op.Cast(cells, to=FLOAT), places[0], axis=0), places[1], axis=1)


def _blanked(
    op: Operators, raw: ir.Value, measured: ir.Value | None, ignored: ir.Value, given: PixelInput
) -> tuple[ir.Value, ir.Value | None]:
    """`Region.blank`. The region counts as measured."""

    def total(values: ir.Value) -> ir.Value:
        return op.ReduceSum(op.ReduceSum(values, [1]), [2])  # in two steps, which round less

    ignored = op.Unsqueeze(ignored, [0, 3])
    kept = op.Sub(1.0, ignored)
    mean = op.Div(total(op.Mul(raw, kept)), op.Max(total(kept if measured is None else op.Mul(measured, kept)), 1.0))
    fill = mean if given.dtype == "float32" else op.Round(mean)
    return op.Where(op.Greater(ignored, 0.0), fill, raw), None if measured is None else op.Max(measured, ignored)


def _through_range(op: Operators, image: ir.Value, raw: ir.Value, spec: EncoderSpec, given: PixelInput) -> ir.Value:
    """Black becomes 0 and white 1. Where an image's depth must be told from its values, `raw` tells it."""
    if given.dtype == "uint8":
        return op.Div(image, 255.0)

    def peak() -> ir.Value:
        return op.ReduceMax(raw, [1, 2, 3])

    if spec.value_range is None:
        fixed = 1.0 if given.dtype == "float32" else float(WHITES[-1])
        return op.Div(image, _usual_white(op, peak(), given) if spec.conversion.white == "guessed" else fixed)
    reading = spec.reading or Reading()
    deep = image
    if (other := reading.other_depth) and given.dtype == "uint16":
        highest = peak()
        darker = op.And(op.Greater(highest, other.above), op.LessOrEqual(highest, other.up_to))
        deep = op.Mul(image, op.Where(darker, other.gain, 1.0))
    low = np.array(spec.value_range.low, np.float32)
    high = np.array(spec.value_range.high, np.float32)
    deep = op.Div(op.Sub(deep, low), high - low)
    if not reading.eight_bits:
        return deep
    beyond_bytes = op.ReduceMax(op.Abs(op.Sub(raw, op.Round(op.Clip(raw, 0.0, 255.0)))), [1, 2, 3])
    return op.Where(op.Greater(beyond_bytes, 0.0), deep, op.Div(image, 255.0))


def _usual_white(op: Operators, peak: ir.Value, given: PixelInput) -> ir.Value:
    """For an older classifier of 8-bit images: the lowest usual white that holds an image's largest value."""
    white = op.Identity(float(WHITES[-1]))
    for lower in WHITES[-2:0:-1]:
        white = op.Where(op.LessOrEqual(peak, float(lower)), float(lower), white)
    return op.Where(op.Less(peak, float(FLOAT_OVERSHOOT)), 1.0, white) if given.dtype == "float32" else white


class _Axis(NamedTuple):
    """The `length` pixels from `first` on are resized to `resized`, of which `kept` are kept from `offset` on."""

    first: ir.Value | int
    length: ir.Value
    resized: ir.Value | int
    offset: ir.Value | int
    kept: ir.Value | int


def _stored_shape(op: Operators, shape: list[ir.Value], side: int) -> list[ir.Value]:
    """`stored_shape`, in float64 like it, so that a half is rounded the same way."""
    height, width = (op.Cast(length, to=DOUBLE) for length in shape)
    by_short_side = op.Div(np.float64(side), op.Min(height, width))
    by_long_side = op.Div(np.float64(MAX_ELONGATION * side), op.Max(height, width))
    factor = op.Min(np.float64(1), by_short_side, by_long_side)
    return [_share(op, length, factor) for length in shape]


def _share(op: Operators, length: ir.Value, factor: ir.Value | np.float64) -> ir.Value:
    """That share of a length, in whole pixels and at least one."""
    exact = op.Mul(op.Cast(length, to=DOUBLE), factor)
    return op.Max(op.Cast(op.Round(exact), to=INT64), 1)


def _centred(op: Operators, inner: ir.Value | int, outer: ir.Value | int) -> ir.Value:
    return op.Div(op.Sub(outer, inner), 2)


def _cropped_and_resized(op: Operators, shape: list[ir.Value], framing: Framing, sizes: Sizes) -> list[_Axis]:
    """`Framing.boxes`"""
    axes = []
    for length, size in zip(shape, sizes, strict=True):
        box = _share(op, length if framing.squash else op.Min(*shape), np.float64(framing.fraction))
        axes.append(_Axis(_centred(op, box, length), box, size, 0, size))
    return axes


def _resized_and_cropped(op: Operators, shape: list[ir.Value], framing: Framing, sizes: Sizes) -> list[_Axis]:
    """`Framing.render`, for bicubic interpolation."""
    short = op.Min(*shape)
    axes = []
    for length, size in zip(shape, sizes, strict=True):
        side = int(size / framing.fraction + 1e-6)
        if framing.squash:
            axes.append(_Axis(0, length, side, (side - size) // 2, size))
            continue
        part = op.Min(length, op.Mul(short, LONGEST_RATIO))
        resized = op.Div(op.Mul(part, side), short)
        axes.append(_Axis(_centred(op, part, length), part, resized, _centred(op, size, resized), size))
    return axes


def _as_strip(op: Operators, image: ir.Value, shape: list[ir.Value], sizes: Sizes) -> ir.Value:
    """`as_strip`. An image that lies across the squares is resized to their shape transposed, and then transposed."""
    across = op.Less(op.Mul(op.Sub(*shape), sizes[0] - sizes[1]), 0)
    lengths = [op.Where(across, *sizes[::-1]), op.Where(across, *sizes)]
    image = _resized(op, image, [_Axis(0, old, new, 0, new) for old, new in zip(shape, lengths, strict=True)], _CUBIC)
    return op.Where(across, *(op.Reshape(each, [0, *sizes, 0]) for each in (_transposed(op, image), image)))


class _Filter(NamedTuple):
    radius: float
    weight: Callable[[Operators, ir.Value], ir.Value]  # of a distance from 0 to the radius, where it is 0


def _triangle(op: Operators, distance: ir.Value) -> ir.Value:
    return op.Sub(1.0, distance)


def _cubic(op: Operators, distance: ir.Value) -> ir.Value:
    """Keys' kernel with a = -0.5, as in Pillow and in torch's antialiased resizing."""

    def polynomial(*coefficients: float) -> ir.Value:
        total = op.Identity(coefficients[0])
        for coefficient in coefficients[1:]:
            total = op.Add(op.Mul(total, distance), coefficient)
        return total

    return op.Where(op.Less(distance, 1.0), polynomial(1.5, -2.5, 0.0, 1.0), polynomial(-0.5, 2.5, -4.0, 2.0))


_TRIANGLE = _Filter(1.0, _triangle)
_CUBIC = _Filter(2.0, _cubic)


def _resized(op: Operators, image: ir.Value, axes: list[_Axis], kernel: _Filter) -> ir.Value:
    """Of [N,H,W,C]. Rows are cheap to gather, so the columns are made rows in their turn."""
    for axis in axes:
        image = _transposed(op, _with_rows_resized(op, image, axis, kernel))
    return image


def _shrunk_as_rgb(op: Operators, image: ir.Value, axes: list[_Axis]) -> ir.Value:
    """As Pillow shrinks 8-bit colour: the width first, and with rounding after each axis."""
    for axis in reversed(axes):
        image = _with_rows_resized(op, _transposed(op, image), axis, _TRIANGLE)
        image = op.Floor(op.Add(image, 0.5))
    return image


def _transposed(op: Operators, image: ir.Value) -> ir.Value:
    return op.Transpose(image, perm=[0, 2, 1, 3])


def _with_rows_resized(op: Operators, image: ir.Value, axis: _Axis, kernel: _Filter) -> ir.Value:
    sources, weights = _taps(op, axis, kernel)
    rows = op.Gather(op.Reshape(image, [0, 0, -1]), sources, axis=1)  # [N, kept, tap, W*C]
    summed = op.MatMul(op.Unsqueeze(weights, [1]), rows)
    return op.Reshape(summed, op.Concat([0, 0], op.Shape(image, start=2), axis=0))


def _taps(op: Operators, axis: _Axis, kernel: _Filter) -> tuple[ir.Value, ir.Value]:
    """[kept, tap]: the pixels that make each new one, and their weights. The filter widens when shrinking."""
    length = op.Cast(axis.length, to=FLOAT)
    step = op.Div(length, op.Cast(axis.resized, to=FLOAT))
    widening = op.Max(step, 1.0)
    reach = op.Mul(widening, kernel.radius)

    places = op.Cast(op.Add(op.Range(0, axis.kept, 1), axis.offset), to=FLOAT)
    centres = op.Unsqueeze(op.Sub(op.Mul(op.Add(places, 0.5), step), 0.5), [1])
    taps = op.Range(1.0, op.Add(op.Ceil(op.Mul(reach, 2.0)), 1.0), 1.0)
    sources = op.Add(op.Floor(op.Sub(centres, reach)), taps)
    inside = op.Min(op.Max(sources, 0.0), op.Sub(length, 1.0))

    distances = op.Min(op.Div(op.Abs(op.Sub(sources, centres)), widening), kernel.radius)
    weights = op.Where(op.Equal(sources, inside), kernel.weight(op, distances), 0.0)
    weights = op.Div(weights, op.ReduceSum(weights, [1]))
    return op.Add(op.Cast(inside, to=INT64), axis.first), weights
