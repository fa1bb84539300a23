"""What numba lacks for fast kernels: raw pointers, 16-bit floats, and a vector of float32 held in registers.

Each function emits a few portable LLVM instructions, which LLVM maps to AVX2, AVX-512 or NEON. A pointer to uint16
holds bfloat16, which is the top half of a float32. A pointer to int16 holds float16.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core import types as numba_types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from genq_engine.kernels.cpu.targets import HOST

types: Any = numba_types  # Its stubs leave out most of what an extension needs.
Pointer = Any
Vector = Any

LANES = HOST.target.block_size  # A vector fills two AVX registers, or four NEON registers.

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_F32, LANES)


class _VectorType(numba_types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"genq_float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)  # type: ignore[no-untyped-call]


_vector = _VectorType()


def instruction(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from numba. `result` is a type, or derives one from the arguments.

    LLVM's integers have no sign, so each value is given its `numba_type`.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typed(_context: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                for value, numba_type in zip(values, signature.args, strict=True):
                    value.numba_type = numba_type
                return emit(builder, *values) or context.get_dummy_value()

            given = tuple(map(types.unliteral, given))
            return (result if isinstance(result, types.Type) else result(*given))(*given), generate

        typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        typed.__name__ = emit.__name__
        defined: Callable[..., Any] = intrinsic(typed)
        return defined

    return define


def _same_as_first(first: Any, *_: Any) -> Any:
    return first


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = f"llvm.fmuladd.v{LANES}f32" if a.type == _VECTOR else "llvm.fmuladd.f32"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(a.type, [a.type] * 3), name)
    return builder.call(function, [a, b, c])


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanes(indices: Any) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(indices)), list(indices))


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count if hasattr(kind, "count") else value)


@instruction(lambda _address, like: types.CPointer(like))
def pointer(builder: Any, address: Any, like: Any) -> Any:
    """The memory at an integer address, as elements of the type of `like`."""
    return builder.inttoptr(address, like.type.as_pointer())


@instruction(types.int64)
def address_of(builder: Any, memory: Any) -> Any:
    return builder.ptrtoint(memory, _I64)


def _shaped_as(value: Any, element: Any) -> Any:
    """The type of one `element`, or of a vector of them if `value` is a vector."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _widened(builder: Any, source: Any, stored: Any) -> Any:
    floats, words = _shaped_as(stored, _F32), _shaped_as(stored, _I32)
    if source.numba_type.dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), _filled(words, 16)), floats)
    if source.numba_type.dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _shaped_as(stored, ir.HalfType())), floats)
    return stored


def _narrowed(builder: Any, target: Any, value: Any) -> Any:
    """Round float32 to the nearest value of the target's type, and to the even one on a tie."""
    shorts, words = _shaped_as(value, _I16), _shaped_as(value, _I32)
    if target.numba_type.dtype == types.int16:
        return builder.bitcast(builder.fptrunc(value, _shaped_as(value, ir.HalfType())), shorts)
    if target.numba_type.dtype != types.uint16:
        return value
    bits = builder.bitcast(value, words)
    odd = builder.and_(builder.lshr(bits, _filled(words, 16)), _filled(words, 1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _filled(words, 0x7FFF))), _filled(words, 16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _filled(words, 0x7FC0), rounded), shorts)


@instruction(types.float32)
def read(builder: Any, source: Any) -> Any:
    """One element of any float type, as float32."""
    return _widened(builder, source, builder.load(source))


@instruction(types.void)
def write(builder: Any, target: Any, value: Any) -> None:
    """Store a float32 as the target's type."""
    builder.store(_narrowed(builder, target, value), target)


@instruction(_vector)
def load(builder: Any, source: Any) -> Any:
    """`read` for LANES elements."""
    elements = ir.VectorType(source.type.pointee, LANES)
    return _widened(builder, source, builder.load(builder.bitcast(source, elements.as_pointer()), align=2))


@instruction(types.void)
def store(builder: Any, target: Any, vector: Any) -> None:
    """`write` for LANES elements."""
    elements = _narrowed(builder, target, vector)
    builder.store(elements, builder.bitcast(target, elements.type.as_pointer()), align=2)


def broadcast(builder: Any, value: Any, count: int) -> Any:
    """Emit a vector of `count` copies of a value."""
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, count), ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, _lanes([0] * count))


@instruction(_vector)
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value, LANES)


@instruction(_vector)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _multiply_add(builder, a, b, c)


@instruction(_vector)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each pair of lanes. Where either is NaN, the result is `b`."""
    return _larger(builder, a, b)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        parts = (builder.shuffle_vector(vector, vector, _lanes(range(at, at + half))) for at in (0, half))
        vector = combine(*parts)
    return builder.extract_element(vector, _I32(0))


@instruction(types.float32)
def lane_sum(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@instruction(types.float32)
def lane_max(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, partial(_larger, builder))


# e**x is 2**n * 2**f for a whole n and |f| <= 1/2. A fit of 2**f on that range is good to 3e-7.
_FIT_POINTS = np.cos(np.linspace(0, np.pi, 64)) / 2
_EXP2 = [*np.polyfit(_FIT_POINTS, 2**_FIT_POINTS, 5, w=2**-_FIT_POINTS).tolist()[:-1], 1.0]  # exp(0) is exact.


@instruction(_same_as_first)
def exp(builder: Any, x: Any) -> Any:
    """e**x of a float32 or a vector. Tiny results become 0, which keeps slow denormals out of later products."""
    floats = x.type
    integers = ir.VectorType(_I32, LANES) if floats == _VECTOR else _I32
    power = builder.fmul(x, _filled(floats, 1 / np.log(2)))
    power = builder.select(builder.fcmp_ordered(">", power, _filled(floats, 126)), _filled(floats, 126), power)
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits, here with the exponent's bias.
    # It relies on LLVM keeping the order of additions, so it must not be called from a `reduction`.
    rounder = _filled(floats, 1.5 * 2**23 + 127)
    rounded = builder.fadd(power, rounder)
    fraction = builder.fsub(power, builder.fsub(rounded, rounder))
    result = _filled(floats, _EXP2[0])
    for coefficient in _EXP2[1:]:
        result = _multiply_add(builder, result, fraction, _filled(floats, coefficient))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, integers), _filled(integers, 23)), floats)
    tiny = builder.fcmp_ordered("<", power, _filled(floats, -80))
    return builder.select(tiny, _filled(floats, 0), builder.fmul(result, scale))


@instruction(types.CPointer(types.float32))
def scratch(builder: Any, size: Any) -> Any:
    """Uninitialised float32 on the stack, until the calling routine returns."""
    memory = builder.alloca(_F32, size)
    memory.align = 64
    return memory


@type_callable(operator.add)
def _type_of_sum(_context: Any) -> Any:
    def of(a: Any, b: Any) -> Any:
        return a if a == b == _vector or (isinstance(a, types.CPointer) and b in types.signed_domain) else None

    return of


@lower_builtin(operator.add, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _advance_pointer(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return builder.gep(values[0], values[1:])


@lower_builtin(operator.add, _VectorType, _VectorType)  # type: ignore[untyped-decorator]
def _add_vectors(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return builder.fadd(*values)
