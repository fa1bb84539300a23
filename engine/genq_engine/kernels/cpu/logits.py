"""The kernels that draw and score tokens. One thread does all the work for a row, and reads no other row.

So a result cannot depend on the batch, on the row's place in it, or on the number of threads. Every dtype is widened
to float32 first, so it does not matter whether the caller has done that already.
"""

import math
import threading
from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.chain.saturation import LARGEST
from genq_engine.kernels.chain.settings import FilterSettings
from genq_engine.kernels.cpu import filters
from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.scratch import Scratch, ScratchMemory, scratch_of
from genq_engine.kernels.cpu.simd import Pointer, pointer, read
from genq_engine.kernels.cpu.sync import fetch_add
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like
from genq_engine.kernels.cpu.tokens import INFINITY, Tokens, keep_few, mass_of

_SETTINGS = FilterSettings._make(map(float, FilterSettings()))  # The kernel reads each setting as a float64.
_LOGITS_PER_THREAD = 2**15  # With fewer than this, waking a thread costs more than it saves.

_caller = threading.local()  # Each calling thread keeps its own scratch memory, so that engines can sample at once.


def sample(logits: Tensor, settings: Sequence[FilterSettings], kept: Tensor | None = None) -> Tensor:
    """If `kept` is given, the logits that the filters keep are also written to their places in it."""
    drawn = torch.empty(len(settings), 2, dtype=torch.float32)
    table = array("d", list(chain.from_iterable(settings)))
    kept_address = 0 if kept is None else kept.data_ptr()
    _for_each_row(_sample, logits, len(settings), table.buffer_info()[0], drawn.data_ptr(), kept_address)
    return drawn


def log_probabilities(logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
    token_ids = token_ids.long().contiguous()
    size = logits.shape[1]
    if not 0 < top_count <= size or not all(0 <= token_id < size for token_id in token_ids.tolist()):
        raise ValueError(f"The scored tokens and the {top_count} best ones must be in the vocabulary of {size}.")
    table = torch.empty(len(token_ids), 2 * (1 + top_count), dtype=torch.float32)
    _for_each_row(_log_probabilities, logits, len(token_ids), token_ids.data_ptr(), top_count, table.data_ptr())
    return table


def _for_each_row(launch: Callable[..., None], logits: Tensor, rows: int, *arguments: int) -> None:
    """Launch one task for each thread. A task has its own scratch memory, and takes rows until none is left."""
    if rows > logits.shape[0]:
        raise ValueError(f"{rows} rows of logits are needed, but there are {logits.shape[0]}.")
    if logits.dtype not in LIKE or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    size = logits.shape[1]
    threads = min(torch.get_num_threads(), rows, 1 + rows * size // _LOGITS_PER_THREAD)
    memory = _scratch_memory(threads, size)
    next_row = array("q", [0])
    source = logits.data_ptr(), logits.stride(0), size, logits.itemsize
    shared = memory.address, memory.buffer_bytes, next_row.buffer_info()[0], rows
    launch(threads, 1, *shared, *source, *arguments, LIKE[logits.dtype])


def _scratch_memory(threads: int, vocab_size: int) -> ScratchMemory:
    memory: ScratchMemory = getattr(_caller, "memory", None) or ScratchMemory(threads, vocab_size)
    if memory.threads < threads or memory.vocab_size < vocab_size:
        memory = ScratchMemory(max(threads, memory.threads), max(vocab_size, memory.vocab_size))
    _caller.memory = memory
    return memory


@kernel
def _sample(
    thread: int, memory: int, buffer_bytes: int, next_row: int, rows: int,
    logits: int, stride: int, size: int, itemsize: int,
    table: int, drawn: int, kept: int, like: Like,
) -> None:  # fmt: skip
    work = scratch_of(thread, memory, buffer_bytes)
    while True:
        row = fetch_add(next_row, 1)
        if row >= rows:
            return
        settings = pointer(table, _SETTINGS)[row]
        source = _as_float32(logits + row * stride * itemsize, size, itemsize, like, work)
        tokens = filters.run_filters(source, size, settings, work)
        result = pointer(drawn, FLOAT32) + 2 * row
        if math.isfinite(tokens.best):
            result[0], result[1] = filters.draw(tokens, settings, work)
        else:
            result[0], result[1] = 0, math.nan
        if kept:
            kept_row = pointer(kept, FLOAT32) + row * size
            for i in range(tokens.length):
                kept_row[tokens.ids[i]] = tokens.logits[i]


@kernel
def _log_probabilities(
    thread: int, memory: int, buffer_bytes: int, next_row: int, rows: int,
    logits: int, stride: int, size: int, itemsize: int,
    token_ids: int, top_count: int, table: int, like: Like,
) -> None:  # fmt: skip
    work = scratch_of(thread, memory, buffer_bytes)
    scored = 1 + top_count
    while True:
        row = fetch_add(next_row, 1)
        if row >= rows:
            return
        source = _as_float32(logits + row * stride * itemsize, size, itemsize, like, work)
        top = keep_few(Tokens(source, work.counting, size, INFINITY), top_count, work)
        log_mass = math.log(mass_of(Tokens(source, work.counting, size, top.best), work))
        result = pointer(table, FLOAT32) + 2 * scored * row
        for i in range(scored):
            token_id = top.ids[i - 1] if i else pointer(token_ids, INT64)[row]
            logprob = max(np.float64(source[token_id]) - top.best - log_mass, -LARGEST)
            result[i] = token_id
            result[scored + i] = logprob if math.isfinite(top.best) else math.nan


@inlined
def _as_float32(address: int, size: int, itemsize: int, like: Like, work: Scratch) -> Pointer:
    if itemsize == 4:
        return pointer(address, FLOAT32)
    source = pointer(address, like)
    for i in range(size):
        work.row[i] = read(source + i)
    return work.row
