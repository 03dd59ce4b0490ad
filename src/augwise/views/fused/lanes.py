"""Explicit vectors of float32 for Numba, so that a sum over a filter's taps stays in registers.

LLVM vectorises innermost loops only, and a filter's innermost loop is over its few taps. These
intrinsics emit portable LLVM vectors, which become whatever instructions the processor has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
TILE = LANES * LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_PICKS = ir.VectorType(ir.IntType(32), LANES)
_FAST = ("fast",)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="augwise.Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_lanes = _LanesType()


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of `array[index]`, the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _as_vector(builder: Any, address: Any, vector: Any = _FLOATS) -> Any:
    return builder.bitcast(address, vector.as_pointer())


def _is_partial(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", count, count.type(LANES))


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """LANES floats from `index` on. Unchecked: for scratch arrays that were padded."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_as_vector(builder, _element(context, builder, signature, arguments)), align=4)

    return _lanes(array, types.intp), build


@intrinsic
def load_some(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to `count` floats or unsigned integers from `index` on, as floats. Reads nothing beyond them."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count = _element(context, builder, signature, arguments), arguments[2]
        vector = ir.VectorType(context.get_data_type(array.dtype), LANES)
        whole, whole_block = _as_vector(builder, address, vector), builder.block
        with builder.if_then(_is_partial(builder, count), likely=False):
            padded = cgutils.alloca_once_value(builder, vector(None))
            cgutils.raw_memcpy(builder, padded, address, count, array.dtype.bitwidth // 8)
            padded_block = builder.block
        source = builder.phi(whole.type)
        source.add_incoming(whole, whole_block)
        source.add_incoming(padded, padded_block)
        values = builder.load(source, align=1)
        return values if array.dtype == types.float32 else builder.uitofp(values, _FLOATS)

    return _lanes(array, types.intp, types.intp), build


@intrinsic
def store(typing_context: Any, array: Any, index: Any, values: Any, count: Any) -> Any:
    """Write up to `count` lanes from `index` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, (values, count) = _element(context, builder, signature, arguments), arguments[2:]
        with builder.if_else(_is_partial(builder, count), likely=False) as (partial, whole):
            with partial:
                cgutils.raw_memcpy(builder, address, cgutils.alloca_once_value(builder, values), count, 4)
            with whole:
                builder.store(values, _as_vector(builder, address), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _lanes, types.intp), build


@intrinsic
def transpose_tile(typing_context: Any, array: Any, index: Any) -> Any:
    """Transpose, in place, the LANES x LANES floats from `index` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _element(context, builder, signature, arguments)
        addresses = [_as_vector(builder, cgutils.gep(builder, first, row * LANES)) for row in range(LANES)]
        rows = [builder.load(address, align=4) for address in addresses]
        half = LANES // 2
        zips = [_PICKS([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
        # Zipping row i with row i + half, log2(LANES) times over, is a transposition.
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], z) for i in range(half) for z in zips]
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp), build


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _PICKS(None))

    return _lanes(types.float32), build


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def lanewise(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda context, builder, signature, pair: operation(builder, *pair)

    return lanewise


add = _lanewise(lambda builder, a, b: builder.fadd(a, b, flags=_FAST))
multiply = _lanewise(lambda builder, a, b: builder.fmul(a, b, flags=_FAST))
smaller = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
larger = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
