"""The sampler's passes over whole rows of float32 logits. Each program takes one row. Nothing is read back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from genq_engine.kernels.cuda.top_k import ordered

_RUN = 4096
_WARPS = 16
_REMOVED = tl.constexpr(float("-inf"))
_HIGHEST = tl.constexpr(2**31 - 1)


def draw(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    places, probabilities = logits.new_empty((rows, 1), dtype=torch.int64), logits.new_empty(rows, 1)
    _draw[(rows,)](places, probabilities, logits, size, draws, draws.stride(0), _RUN, num_warps=_WARPS)
    return places, probabilities


def keep_nucleus(logits: Tensor, top_p: Tensor) -> None:
    rows, size = logits.shape
    _keep_nucleus[(rows,)](logits, logits.stride(0), size, top_p, top_p.stride(0), _RUN, num_warps=_WARPS)


@triton.jit
def _best_and_mass(row: tl.tensor, size: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The mass is NaN if the row has a NaN or no finite best."""
    columns = tl.arange(0, RUN)
    bests, masses = tl.full([RUN], _REMOVED, tl.float32), tl.zeros([RUN], tl.float32)
    for first in range(0, size, RUN):
        bests = tl.maximum(bests, tl.load(row + first + columns, first + columns < size, _REMOVED))
    best = tl.max(bests, 0)
    for first in range(0, size, RUN):
        masses += tl.exp(tl.load(row + first + columns, first + columns < size, _REMOVED) - best)
    return best, tl.sum(masses, 0)


@triton.jit(do_not_specialize=["size", "draws_stride"], do_not_specialize_on_alignment=["logits", "draws"])
def _draw(
    places: tl.tensor, probabilities: tl.tensor, logits: tl.tensor, size: tl.tensor,
    draws: tl.tensor, draws_stride: tl.tensor, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """If rounding keeps the sum from reaching the draw, this picks the last token that was not removed."""
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    row = logits + index * size
    best, mass = _best_and_mass(row, size, RUN)
    remaining = tl.load(draws + index * draws_stride) * mass
    first = 0
    found = size  # Until a column is found.
    last_live = 0
    while (first < size) & (found == size):
        ids = first + columns
        weights = tl.exp(tl.load(row + ids, ids < size, _REMOVED) - best)
        found = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > remaining), ids, size), 0)
        last_live = tl.maximum(last_live, tl.max(tl.where(weights > 0, ids, 0), 0))
        remaining -= tl.sum(weights, 0)
        first += RUN
    place = tl.where(found < size, found, last_live)
    tl.store(places + index, place)
    tl.store(probabilities + index, tl.exp(tl.load(row + place) - best) / mass)


@triton.jit(do_not_specialize=["stride", "size", "top_p_stride"], do_not_specialize_on_alignment=["logits", "top_ps"])
def _keep_nucleus(
    logits: tl.tensor, stride: tl.tensor, size: tl.tensor, top_ps: tl.tensor, top_p_stride: tl.tensor, RUN: tl.constexpr
) -> None:
    """Bisects for the lowest logit that is kept, in at most 32 passes. Each bound moves to a logit of the row."""
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    row = logits + index * stride
    top_p = tl.load(top_ps + index * top_p_stride)
    best, mass = _best_and_mass(row, size, RUN)
    if (top_p >= 1) | (mass != mass):  # The draw will report a NaN.
        return
    # The logits above `high` have the mass `above`, which is less than `wanted`. Those at or above `low` have enough.
    wanted = tl.maximum(top_p * mass, 0.5)  # The best token weighs 1, so it is always kept.
    above = 0.0
    low, high = ordered(best - 128), ordered(best)
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        masses = tl.zeros([RUN], tl.float32)
        next_up, next_down = tl.zeros([RUN], tl.int32) + high, tl.zeros([RUN], tl.int32) + low
        for first in range(0, size, RUN):
            run = tl.load(row + first + columns, first + columns < size, _REMOVED)
            keys = ordered(run)
            masses += tl.where(keys > middle, tl.exp(run - best), 0.0)
            next_up = tl.minimum(next_up, tl.where(keys > middle, keys, _HIGHEST))
            next_down = tl.maximum(next_down, tl.where(keys > middle, -_HIGHEST, keys))
        found = tl.sum(masses, 0)
        low = tl.where(found >= wanted, tl.min(next_up, 0), low)
        high = tl.where(found >= wanted, high, tl.max(next_down, 0))
        above = tl.where(found >= wanted, above, found)
    ties = 0  # Among the tokens that tie with the lowest kept logit, the lower ids are kept.
    for first in range(0, size, RUN):
        run = tl.load(row + first + columns, first + columns < size, _REMOVED)
        keys = ordered(run)
        is_tie = (keys == high).to(tl.int32)
        mass_before = above + (ties + tl.cumsum(is_tie, 0) - 1) * tl.exp(run - best)
        is_kept = (keys > high) | ((keys == high) & (mass_before < wanted))
        tl.store(row + first + columns, tl.where(is_kept, run, _REMOVED), first + columns < size)
        ties += tl.sum(is_tie, 0)
