"""How the CPU kernels are compiled, cached and spread over threads."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch

from genq_engine.kernels.cpu.simd import fetch_add

Function = TypeVar("Function", bound=Callable[..., Any])

_compile: Any = partial(numba.njit, fastmath={"contract"}, error_model="numpy", no_cfunc_wrapper=True)
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def routine(function: Function) -> Function:
    """Called from compiled code only."""
    return cast(Function, _compile(function, no_cpython_wrapper=True))


def inlined(function: Function) -> Function:
    """A routine that is always merged into its caller, so that vectors stay in registers and constants fold."""
    return cast(Function, _compile(function, no_cpython_wrapper=True, forceinline=True))


def reduction(function: Function) -> Function:
    """An inlined routine whose sums may be reordered, so that its loop can be vectorised."""
    return cast(
        Function, _compile(function, no_cpython_wrapper=True, forceinline=True, fastmath={"contract", "reassoc"})
    )


def kernel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, *arguments)` into `launch(tasks, grain, *arguments)`, which runs it for every index.

    Threads draw runs of tasks as they go, so one that loses its core to another process holds up little.
    A run is at least `grain` tasks, and a launch of no more than that wakes no other thread.
    """
    # numba cannot cache a closure over compiled code, so each kernel gets copies with their own globals.
    names = globals() | {"_task": routine(task)}
    names["_draw_tasks"] = routine(_copy(_draw_tasks, names, f"{task.__name__}_tasks"))
    # Its cache notices edits only to this file, so the name covers the others.
    launch = _copy(_launch, names, f"{task.__name__}_{_SOURCES.hexdigest()[:12]}")
    compiled = _compile(launch, parallel=True)
    with suppress(RuntimeError):  # With nowhere to write, every start compiles.
        compiled.enable_caching()
    return lambda *arguments: compiled(torch.get_num_threads(), *arguments)


def _copy(function: Callable[..., None], names: dict[str, Any], name: str) -> FunctionType:
    copy = FunctionType(function.__code__, names, name)
    copy.__qualname__ = name
    return copy


_task: Callable[..., None]


def _launch(threads: int, tasks: int, grain: int, *arguments: Any) -> None:
    threads = min(threads, -(-tasks // grain))
    counter = np.empty(1, dtype=np.int64)
    counter[0] = 0
    if threads <= 1:
        _draw_tasks(counter, 1, tasks, grain, arguments)
    else:
        for _ in numba.prange(threads):
            _draw_tasks(counter, threads, tasks, grain, arguments)


def _draw_tasks(counter: np.ndarray, threads: int, tasks: int, grain: int, arguments: tuple[Any, ...]) -> None:
    """Long runs first, which read memory in order, and short ones last, so that the threads end together."""
    while True:
        run = max(grain, (tasks - counter[0]) // (4 * threads))
        first = fetch_add(counter.ctypes.data, run)
        if first >= tasks:
            return
        for index in range(first, min(first + run, tasks)):
            _task(index, *arguments)  # noqa: F821
