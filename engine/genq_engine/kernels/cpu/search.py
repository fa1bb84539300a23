"""Finds the values in a row of float32 that pass a test. A block with no such value costs one vectorised comparison."""

from typing import Any

import numpy as np
from llvmlite import ir

from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.outlining import never_inline
from genq_engine.kernels.cpu.simd import Pointer, broadcast, instruction, types

BLOCK = 64  # A block's results are the bits of one int64, with the lowest bit for its first value.

_I64 = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), BLOCK)


def _load(builder: Any, values: Any) -> Any:
    return builder.load(builder.bitcast(values, _FLOATS.as_pointer()), align=4)


@instruction(types.int64)
def _block_above(builder: Any, values: Any, floor: Any) -> Any:
    return builder.bitcast(builder.fcmp_unordered(">", _load(builder, values), broadcast(builder, floor, BLOCK)), _I64)


@instruction(types.int64)
def _block_within(builder: Any, values: Any, low: Any, high: Any) -> Any:
    block = _load(builder, values)
    reaches_low = builder.fcmp_ordered(">=", block, broadcast(builder, low, BLOCK))
    stays_under_high = builder.fcmp_ordered("<=", block, broadcast(builder, high, BLOCK))
    return builder.bitcast(builder.and_(reaches_low, stays_under_high), _I64)


@instruction(types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set. There must be one."""
    return builder.cttz(bits, ir.IntType(1)(1))


@inlined
def bits_above(values: Pointer, count: int, floor: np.float32) -> int:
    """A bit for each value of the first block that is above `floor`, or is NaN. The row has `count` values left."""
    if count >= BLOCK:
        return int(_block_above(values, floor))
    bits = 0
    for i in range(count):
        bits |= int(not values[i] <= floor) << i
    return bits


@routine
def find_within(values: Pointer, count: int, low: np.float32, high: np.float32, places: Pointer) -> int:
    """Write the places of the values from `low` to `high`, both included, in rising order. Returns their number."""
    never_inline()
    found = 0
    for first in range(0, count - BLOCK + 1, BLOCK):
        bits = _block_within(values + first, low, high)
        while bits:
            places[found] = first + lowest_bit(bits)
            found += 1
            bits &= bits - 1
    for place in range(count // BLOCK * BLOCK, count):
        if low <= values[place] <= high:
            places[found] = place
            found += 1
    return found
