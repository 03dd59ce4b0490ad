"""How the kernels are compiled, and vectors of float32 so that a sum over a filter's taps stays in registers.

LLVM vectorises innermost loops only, and a filter's innermost loop is over its few taps. These
intrinsics emit portable LLVM vectors, which become whatever instructions the processor has.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# Numba checks a signed index for being negative, which keeps a loop from being vectorised.
unsigned = np.uint64

# Numba widens arithmetic with a Python float to float64.
ZERO, ONE = np.float32(0), np.float32(1)

# Only the parts of fast math that change no result. If the compiler may reorder sums or fuse them with products, it
# does so one way in a kernel just compiled and another way in one loaded from the cache, and the first run after
# installing cannot be resumed exactly. Where fusing matters, the kernels ask for it with `multiply_add`.
FAST_MATH = ("nnan", "ninf", "nsz")

LANES = 16
TILE = LANES * LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_PICKS = ir.VectorType(ir.IntType(32), LANES)
# Three rounds of shuffles, each with its pairs of rows and the two picks from a pair: singles, twos, then fours.
_TRANSPOSITION = (
    (((0, 1), (2, 3), (4, 5), (6, 7)), ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))),
    (((0, 2), (1, 3), (4, 6), (5, 7)), ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15))),
    (((0, 4), (1, 5), (2, 6), (3, 7)), ((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15))),
)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache watches only a kernel's own file: delete `__pycache__` here after editing a callee."""
    compiled = numba.njit(nogil=True, fastmath=set(FAST_MATH), error_model="numpy")(function)
    # It raises if neither the installation nor the home folder can be written to. Each process then compiles anew.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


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
        # In blocks of 8 x 8, which fit the registers of every processor, and mostly within 128-bit halves.
        eight = ir.VectorType(ir.FloatType(), 8)

        def addresses(top: int, left: int) -> list[Any]:
            rows = range(top, top + 8)
            return [_as_vector(builder, cgutils.gep(builder, first, row * LANES + left), eight) for row in rows]

        def transposed(top: int, left: int) -> list[Any]:
            rows = [builder.load(address, align=4) for address in addresses(top, left)]
            for pairs, picks in _TRANSPOSITION:
                masks = [ir.VectorType(ir.IntType(32), 8)(list(pick)) for pick in picks]
                rows = [builder.shuffle_vector(rows[a], rows[b], mask) for a, b in pairs for mask in masks]
            return [rows[i] for i in (0, 2, 4, 6, 1, 3, 5, 7)]

        for corners in ([(0, 0)], [(8, 8)], [(0, 8), (8, 0)]):
            for (top, left), rows in [(corner, transposed(*corner)) for corner in corners]:
                for row, address in zip(rows, addresses(left, top), strict=True):
                    builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp), build


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _PICKS(None))

    return _lanes(types.float32), build


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """left * right + addend, in one instruction if the processor has it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), arguments
        )

    return _lanes(_lanes, _lanes, _lanes), build


def _lanewise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def lanewise(typing_context: Any, left: Any, right: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda context, builder, signature, pair: operation(builder, *pair)

    return lanewise


add = _lanewise(lambda builder, a, b: builder.fadd(a, b, flags=FAST_MATH))
multiply = _lanewise(lambda builder, a, b: builder.fmul(a, b, flags=FAST_MATH))
smaller = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
larger = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
