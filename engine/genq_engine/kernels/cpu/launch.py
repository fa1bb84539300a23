"""Spreads kernels over threads.

A launch is packed into a command: a compiled function, its number of tasks, and its arguments. Any number of commands
can run one after another in a single parallel region, without the GIL.
"""

import struct
import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.np.ufunc.parallel import threading_layer

from genq_engine.kernels.cpu.compiler import cached, routine
from genq_engine.kernels.cpu.simd import types
from genq_engine.kernels.cpu.sync import atomic_load, call, fetch_add, sleep_briefly
from genq_engine.kernels.cpu.tensors import ROW_GRAIN

# For a number of rows, a launch's number of tasks, its grain, and any further sizes, which are its first arguments.
Split = Callable[[int], tuple[int, ...]]


class Command(NamedTuple):
    packed: bytes
    split: Split
    rows: int


# While this is set, row kernels add their commands to it, and do not run them.
recorded: ContextVar[list[Command] | None] = ContextVar("recorded", default=None)

_HEADER = 4  # A command starts with four int64 words: its length, its function, its number of tasks and its grain.
FIRST_SIZE_WORD = 2  # Where the words that a `Split` gives begin.
# For each type of argument, its `struct` code and its numba type.
_KINDS: dict[type, tuple[str, Any]] = {
    int: ("q", types.int64),
    float: ("d", types.float64),
    np.float32: ("f", types.float32),
    np.uint16: ("H", types.uint16),
    np.int16: ("h", types.int16),
}
_COUNTER_WORDS = 8  # Each command's counters get a cache line of their own.
_SPINS = 200_000  # Tens of microseconds. A task takes longer only if its thread has been descheduled.


def kernel(task: Callable[..., None]) -> Callable[..., None]:
    """Make `task(index, *arguments)` into `launch(tasks, grain, *arguments)`, which runs it for every index.

    A thread takes at least `grain` tasks at a time. A launch of at most `grain` tasks runs on the calling thread.
    """
    pack = _packer(task)

    def launch(tasks: int, grain: int, *arguments: Any) -> None:
        _run_alone(pack(tasks, grain, *arguments), tasks, grain)

    return launch


def row_kernel(task: Callable[..., None]) -> Callable[..., None]:
    """A kernel that is launched as `launch(split, rows, *arguments)`, and that `replay.py` can record.

    Only what `split` returns may depend on the number of rows, so that a recording can serve any number.
    """
    pack = _packer(task)

    def launch(split: Split, rows: int, *arguments: Any) -> None:
        sizes = split(rows)
        packed = pack(*sizes, *arguments)
        if (commands := recorded.get()) is None:
            _run_alone(packed, *sizes[:2])
        else:
            commands.append(Command(packed, split, rows))

    return launch


def each_row(rows: int) -> tuple[int, ...]:
    """The split in which each row is a task."""
    return rows, ROW_GRAIN


def _packer(task: Callable[..., None]) -> Callable[..., bytes]:
    name = task.__module__.rpartition(".")[2] + task.__name__  # It names the cached machine code.

    @cache
    def compile_for(kinds: tuple[type, ...]) -> tuple[struct.Struct, Any]:
        codes, fields = zip(*(_KINDS[kind] for kind in kinds), strict=True)
        signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(fields)))
        function = cached(partial(numba.cfunc, signature), _run_tasks, name, _task=routine(task))
        return struct.Struct(f"{_HEADER}q{''.join(codes)}0q"), function

    def pack(tasks: int, grain: int, *arguments: Any) -> bytes:
        layout, function = compile_for(tuple(map(type, arguments)))
        return layout.pack(layout.size // 8, function.address, tasks, grain, *arguments)

    return pack


def _run_alone(command: bytes, tasks: int, grain: int) -> None:
    useful_threads = -(-tasks // grain)
    run(bytearray(command), 1, min(torch.get_num_threads(), useful_threads))


_task: Callable[..., None]  # `_packer` sets this in each copy of `_run_tasks` that it compiles.


def _run_tasks(first: int, end: int, arguments: Any) -> None:
    unpacked = arguments[0]
    for index in range(first, end):
        _task(index, *unpacked)  # noqa: F821


@routine
def _work_through(words: Any, commands: int, counters: Any, threads: int) -> None:
    """Threads wait for tasks to finish, not for each other, so a descheduled thread delays only its own tasks."""
    start = 0  # The first word of the current command.
    for command in range(commands):
        function, tasks, grain = words[start + 1], words[start + 2], words[start + 3]
        taken = counters.ctypes.data + command * _COUNTER_WORDS * 8
        done = taken + 8
        while atomic_load(taken) < tasks:
            # Large shares come first and read memory in order. Small ones come last, so the threads finish together.
            count = max(grain, (tasks - atomic_load(taken)) // (2 * threads))
            first = fetch_add(taken, count)
            end = min(first + count, tasks)
            if end > first:
                call(function, first, end, words.ctypes.data + (start + _HEADER) * 8)
                fetch_add(done, end - first)
        spins = 0
        while command + 1 < commands and atomic_load(done) < tasks:
            spins += 1
            if spins > _SPINS:
                sleep_briefly()  # Frees this core for the thread that is being waited for.
        start += words[start]


def _run(packed: bytearray, commands: int, threads: int) -> None:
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
numba.get_num_threads()  # This makes numba choose its threading layer.
# Without the system's OpenMP, numba uses threads of its own, which abort the process if two engines launch at once.
_launch_lock = threading.Lock() if threading_layer() == "workqueue" else nullcontext()


def run(packed: bytearray, commands: int, threads: int) -> None:
    with _launch_lock:
        _compiled_run(packed, commands, threads)
