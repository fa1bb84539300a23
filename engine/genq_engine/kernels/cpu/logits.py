"""The sampler's passes over a whole vocabulary, each fused so that a row is read from memory once."""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Summary
from genq_engine.kernels.cpu.compiler import inlined, reduction
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import LANES, Pointer, exp, lane_max, larger, load, pointer, scratch, splat
from genq_engine.kernels.cpu.tensors import FLOAT32, INT32, INT64, ROW_GRAIN

_REMOVED = np.float32(-np.inf)
_RUN = 512  # A row is processed in runs of this many logits, whose weights fit on the stack.
_GRAIN = 2


def remove_disallowed(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    size, width = logits.shape[1], allowed.shape[1]
    if logits.dtype != torch.float32 or logits.stride(1) != 1 or width % 4 or width * 8 < size:
        raise ValueError("The logits must be rows of float32, and each mask must cover a row in whole 32-bit words.")
    addresses = logits.data_ptr(), rows.data_ptr(), allowed.data_ptr()
    _remove_disallowed(len(rows), ROW_GRAIN, *addresses, logits.stride(0), size, width // 4)


def summarise(logits: Tensor) -> Summary:
    out = torch.empty(len(logits), len(Summary._fields), dtype=torch.float32)
    _summarise(len(logits), _GRAIN, out.data_ptr(), logits.data_ptr(), logits.shape[1])
    return Summary(*out.split(1, dim=1))


def draw(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    columns = torch.empty(rows, 1, dtype=torch.int64)
    probabilities = torch.empty(rows, 1, dtype=torch.float32)
    addresses = columns.data_ptr(), probabilities.data_ptr(), logits.data_ptr(), draws.data_ptr()
    _draw(rows, _GRAIN if size > _RUN else rows, *addresses, size)
    return columns, probabilities


@kernel
def _remove_disallowed(mask: int, logits: int, rows: int, allowed: int, stride: int, size: int, width: int) -> None:
    row_of = pointer(rows, INT64)
    words = pointer(allowed, INT32) + mask * width
    target = pointer(logits, FLOAT32) + row_of[mask] * stride
    for index in range(size // 32):  # A fixed length, so that the inner loop is vectorised.
        word, run = words[index], target + 32 * index
        for bit in range(32):
            run[bit] = run[bit] if word & (1 << bit) else _REMOVED
    for token in range(size // 32 * 32, size):
        target[token] = target[token] if words[token // 32] & (1 << token % 32) else _REMOVED


@kernel
def _summarise(row: int, out: int, logits: int, size: int) -> None:
    source = pointer(logits, FLOAT32) + row * size
    target = pointer(out, FLOAT32) + row * 4
    weights = scratch(_RUN)
    best = _best(source, size)
    mass = weighted_gaps = count = gaps = squares = 0.0
    for first in range(0, size, _RUN):
        length = min(_RUN, size - first)
        mass += _write_weights(weights, source + first, length, best)
        sums = _gap_sums(source + first, weights, length, best)
        weighted_gaps += sums[0]
        count += sums[1]
        gaps += sums[2]
        squares += sums[3]
    target[0], target[1], target[2] = best, mass, weighted_gaps
    target[3] = np.sqrt(max(squares / count - (gaps / count) ** 2, 0.0))


@kernel
def _draw(row: int, columns: int, probabilities: int, logits: int, draws: int, size: int) -> None:
    source = pointer(logits, FLOAT32) + row * size
    draw_of = pointer(draws, FLOAT32)
    column_of, probability_of = pointer(columns, INT64), pointer(probabilities, FLOAT32)
    best = _best(source, size)
    runs = -(-size // _RUN)
    weights, masses = scratch(_RUN), scratch(runs)
    total = 0.0
    for run in range(runs):
        masses[run] = _write_weights(weights, source + run * _RUN, min(_RUN, size - run * _RUN), best)
        total += masses[run]
    run, remaining = _find(masses, runs, draw_of[row] * total)
    length = min(_RUN, size - run * _RUN)
    _write_weights(weights, source + run * _RUN, length, best)
    offset, _ = _find(weights, length, remaining)
    column_of[row] = run * _RUN + offset
    probability_of[row] = weights[offset] / total


@inlined
def _find(weights: Pointer, count: int, mass: float) -> tuple[int, float]:
    """Subtract the weights from `mass` in order. Return the index at which it runs out, and the mass left before it.

    If rounding keeps the mass from running out, the index is that of the last positive weight.
    """
    found, remaining = 0, mass
    for index in range(count):
        if weights[index] > 0:
            found, remaining = index, mass
            mass -= weights[index]
            if mass < 0:
                break
    return found, remaining


@inlined
def _best(source: Pointer, size: int) -> np.float32:
    """The highest logit. This may skip a NaN, but the weights will then contain it."""
    lanes = splat(_REMOVED)
    for first in range(0, size - LANES + 1, LANES):
        lanes = larger(load(source + first), lanes)
    best: np.float32 = lane_max(lanes)
    for token in range(size // LANES * LANES, size):
        best = max(best, source[token])
    return best


@inlined
def _write_weights(weights: Pointer, source: Pointer, length: int, best: np.float32) -> float:
    for i in range(length):
        weights[i] = exp(source[i] - best)
    return _sum(weights, length)


@reduction
def _sum(values: Pointer, length: int) -> float:
    """Sums in float64, so that the result hardly depends on how much padding the batch adds to the row."""
    total = 0.0
    for i in range(length):
        total += values[i]
    return total


@reduction
def _gap_sums(source: Pointer, weights: Pointer, length: int, best: np.float32) -> tuple[float, float, float, float]:
    """Sums in float64, where even the square of a saturated logit is finite."""
    weighted = count = gaps = squares = 0.0
    for i in range(length):
        is_live = source[i] > _REMOVED
        gap = np.float64(source[i]) - np.float64(best) if is_live else 0.0
        weighted += weights[i] * gap
        count += 1.0 if is_live else 0.0
        gaps += gap
        squares += gap * gap
    return weighted, count, gaps, squares
