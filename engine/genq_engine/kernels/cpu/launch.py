"""Spreads kernels over threads.

A launch is packed into a command: a compiled function, how many tasks it has, and its arguments. Any number of commands
run in turn within one parallel region, without the GIL.
"""

import struct
import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from numba.np.ufunc.parallel import threading_layer

from genq_engine.kernels.cpu.compiler import cached, routine
from genq_engine.kernels.cpu.simd import types
from genq_engine.kernels.cpu.sync import call, fetch_add, nap, peek

# While this is set, each command that is run is also added to it.
recorded: ContextVar[list[bytes] | None] = ContextVar("recorded", default=None)

_HEADER = 4  # Words: the command's length, its function, its tasks and their grain.
_KINDS = {int: ("q", types.int64), float: ("d", types.float64), np.float32: ("f", types.float32)}
_KINDS[np.uint16] = "H", types.uint16
_COUNTER_WORDS = 8  # A cache line.
_SPINS = 200_000  # Tens of microseconds: longer than a task, unless its thread has lost its core.


def kernel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, *arguments)` into `launch(tasks, grain, *arguments)`, which runs it for every index.

    Threads take at least `grain` tasks at a time, and a launch of no more than that wakes no other thread.
    """

    @cache
    def compile_for(kinds: tuple[type, ...]) -> tuple[struct.Struct, Any]:
        codes, fields = zip(*(_KINDS[kind] for kind in kinds), strict=True)
        signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(fields)))
        function = cached(partial(numba.cfunc, signature), _run_tasks, task.__name__, _task=routine(task))
        return struct.Struct(f"{_HEADER}q{''.join(codes)}0q"), function

    def launch(tasks: int, grain: int, *arguments: Any) -> None:
        layout, function = compile_for(tuple(map(type, arguments)))
        command = layout.pack(layout.size // 8, function.address, tasks, grain, *arguments)
        if (commands := recorded.get()) is not None:
            commands.append(command)
        run(command, 1, min(torch.get_num_threads(), -(-tasks // grain)))

    return launch


_task: Callable[..., None]


def _run_tasks(first: int, end: int, arguments: Any) -> None:
    unpacked = arguments[0]
    for index in range(first, end):
        _task(index, *unpacked)  # noqa: F821


@routine
def _work_through(words: Any, commands: int, counters: Any, threads: int) -> None:
    """A thread waits for tasks and not for threads, so one that loses its core holds up only the tasks it has taken."""
    at = 0
    for command in range(commands):
        function, tasks, grain = words[at + 1], words[at + 2], words[at + 3]
        taken = counters.ctypes.data + command * _COUNTER_WORDS * 8
        done = taken + 8
        while peek(taken) < tasks:
            # Long runs first, which read memory in order, and short ones last, so that the threads end together.
            count = max(grain, (tasks - peek(taken)) // (2 * threads))
            first = fetch_add(taken, count)
            end = min(first + count, tasks)
            if end > first:
                call(function, first, end, words.ctypes.data + (at + _HEADER) * 8)
                fetch_add(done, end - first)
        spins = 0
        while command + 1 < commands and peek(done) < tasks:
            spins += 1
            if spins > _SPINS:
                nap()  # Frees this core for the thread that is being waited for.
        at += words[at]


def _run(packed: bytes, commands: int, threads: int) -> None:
    words = np.frombuffer(packed, dtype=np.int64)
    counters = np.empty(commands * _COUNTER_WORDS, dtype=np.int64)
    for index in range(len(counters)):  # numba would make `np.zeros` a parallel region of its own.
        counters[index] = 0
    if threads <= 1:
        _work_through(words, commands, counters, 1)
    else:
        for _ in numba.prange(threads):
            _work_through(words, commands, counters, threads)


_compiled_run = cached(partial(numba.njit, parallel=True, nogil=True), _run, "run")
numba.get_num_threads()  # Makes it choose its threads.
# Without the system's OpenMP, numba uses threads of its own, which abort the process if two engines call at once.
_turn = threading.Lock() if threading_layer() == "workqueue" else nullcontext()


def run(packed: bytes, commands: int, threads: int) -> None:
    with _turn:
        _compiled_run(packed, commands, threads)
