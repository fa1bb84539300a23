"""The memory in which one thread samples one row. A whole vocabulary is too large for the stack."""

from typing import NamedTuple

import numpy as np

from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.simd import Pointer, pointer
from genq_engine.kernels.cpu.tensors import FLOAT32, INT32

MAX_BINS = 2048

_FLOAT64 = np.float64(0)
_STAGGER = 320  # Bytes. Buffers that start a multiple of 4 KiB apart compete for the same cache lines.


class Scratch(NamedTuple):
    """Each buffer has room for a whole vocabulary. Only the pages that are used take memory."""

    counting: Pointer  # 0, 1, 2 and so on. It is never written.
    row: Pointer  # The row as float32, if it came in another dtype.
    logits: Pointer  # Of the tokens that the stages have kept.
    ids: Pointer
    weights: Pointer
    keys: Pointer
    places: Pointer  # The result of the last search.
    sums: Pointer  # MAX_BINS float64, or one for each run of a row.
    # These are for `last_needed` alone.
    bins: Pointer
    narrowed_keys: Pointer
    narrowed_weights: Pointer
    narrowed_places: Pointer


class ScratchMemory:
    """A `Scratch` for each of several threads, one after another from `address` on."""

    def __init__(self, threads: int, vocab_size: int) -> None:
        self.threads = threads
        self.vocab_size = vocab_size
        self.buffer_bytes = -(-max(4 * vocab_size, 8 * MAX_BINS) // 4096) * 4096 + _STAGGER
        self._memory = np.empty((threads, _BUFFERS, self.buffer_bytes // 4), dtype=np.int32)
        self._memory[:, 0, :vocab_size] = np.arange(vocab_size)
        self.address: int = self._memory.ctypes.data


_BUFFERS = len(Scratch._fields)


@inlined
def scratch_of(thread: int, address: int, buffer_bytes: int) -> Scratch:
    start = address + thread * _BUFFERS * buffer_bytes
    return Scratch(
        counting=pointer(start, INT32),
        row=pointer(start + buffer_bytes, FLOAT32),
        logits=pointer(start + 2 * buffer_bytes, FLOAT32),
        ids=pointer(start + 3 * buffer_bytes, INT32),
        weights=pointer(start + 4 * buffer_bytes, FLOAT32),
        keys=pointer(start + 5 * buffer_bytes, FLOAT32),
        places=pointer(start + 6 * buffer_bytes, INT32),
        sums=pointer(start + 7 * buffer_bytes, _FLOAT64),
        bins=pointer(start + 8 * buffer_bytes, FLOAT32),
        narrowed_keys=pointer(start + 9 * buffer_bytes, FLOAT32),
        narrowed_weights=pointer(start + 10 * buffer_bytes, FLOAT32),
        narrowed_places=pointer(start + 11 * buffer_bytes, INT32),
    )
