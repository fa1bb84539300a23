"""What numba lacks for threads that share work: atomic counters, sleeping, and calling a function by its address."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from genq_engine.kernels.cpu.simd import instruction, types

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SLEEP_MICROSECONDS = 10


@instruction(types.int64)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to the int64 at an address and return its old value. A thread that sees the sum sees earlier writes too."""
    return builder.atomic_rmw("add", builder.inttoptr(address, _I64.as_pointer()), amount, "acq_rel")


@instruction(types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _I64.as_pointer()), "acquire", align=8)


@instruction(types.void)
def sleep_briefly(builder: Any) -> None:
    usleep = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I32, [_I32]), "usleep")
    builder.call(usleep, [_I32(_SLEEP_MICROSECONDS)])


@instruction(types.void)
def call(builder: Any, address: Any, first: Any, end: Any, arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_I64, _I64, cgutils.voidptr_t])
    function = builder.inttoptr(address, signature.as_pointer())
    builder.call(function, [first, end, builder.inttoptr(arguments, cgutils.voidptr_t)])
