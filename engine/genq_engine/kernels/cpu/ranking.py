"""Answers questions about rank order without sorting. A higher key ranks first, and the lower place wins a tie."""

import numpy as np

from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.outlining import never_inline
from genq_engine.kernels.cpu.scratch import MAX_BINS, Scratch
from genq_engine.kernels.cpu.search import BLOCK, bits_above, find_within, lowest_bit
from genq_engine.kernels.cpu.simd import LANES, Pointer, fma, lane_max, larger, load, splat

_MIN_BINS = 8


@routine
def best_few(logits: Pointer, ids: Pointer, count: int, k: int, best: Pointer, best_ids: Pointer) -> None:
    """Write the k best logits and their ids in rank order, with NaN first. The output may be the input.

    This takes one pass, but its insertions grow with the square of k.
    """
    never_inline()
    for place in range(k):
        _insert(best, best_ids, place, logits[place], ids[place])
    for first in range(0, count, BLOCK):
        bits = bits_above(logits + first, count - first, best[k - 1])
        while bits:
            place = first + lowest_bit(bits)
            bits &= bits - 1
            if place >= k and _outranks(logits[place], best[k - 1]):
                _insert(best, best_ids, k - 1, logits[place], ids[place])


@inlined
def _outranks(a: np.float32, b: np.float32) -> bool:
    return bool(not a <= b and not np.isnan(b))


@inlined
def _insert(best: Pointer, best_ids: Pointer, rank: int, logit: np.float32, token_id: int) -> None:
    while rank and _outranks(logit, best[rank - 1]):
        best[rank], best_ids[rank] = best[rank - 1], best_ids[rank - 1]
        rank -= 1
    best[rank], best_ids[rank] = logit, token_id


@routine
def last_needed(keys: Pointer, count: int, mass: float, work: Scratch) -> int:
    """Add up `work.weights` in rank order, and return the place at which the sum first exceeds `mass`.

    Each round adds the weights into bins by key, and goes on with only the bin in which that happens.
    """
    never_inline()
    weights, places = work.weights, work.counting
    lowest, highest = _key_range(keys, count)
    while lowest < highest:
        bin_count = _assign_bins(keys, count, lowest, highest, work.bins)
        if bin_count == 1:  # The keys differ by a denormal, and the CPU is set to flush those to zero.
            break
        for index in range(bin_count):
            work.sums[index] = 0.0
        for i in range(count):
            work.sums[np.int32(work.bins[i])] += weights[i]
        chosen, mass = run_out(work.sums, bin_count, mass)
        count = find_within(work.bins, count, np.float32(chosen), np.float32(chosen), work.places)
        for i in range(count):
            place = work.places[i]
            work.narrowed_keys[i] = keys[place]
            work.narrowed_weights[i] = weights[place]
            work.narrowed_places[i] = places[place]
        keys, weights, places = work.narrowed_keys, work.narrowed_weights, work.narrowed_places
        lowest, highest = _key_range(keys, count)
    tie, _ = run_out(weights, count, mass)
    return int(places[tie])


@inlined
def _assign_bins(keys: Pointer, count: int, lowest: np.float32, highest: np.float32, bins: Pointer) -> int:
    """Give each key a bin by its distance from the highest, and return the number of bins.

    A bin is the leading bits of that distance. Bins therefore widen with the distance, and any range of keys fits.
    """
    # Without an offset, most bins would go to tiny distances. With this one, the two extremes never share a bin.
    offset = min(highest - lowest, np.float32(1))
    nearest = _bits(offset)
    span = _bits(highest - lowest + offset) - nearest
    shift = np.int32(0)
    while span >> shift >= min(max(count, _MIN_BINS), MAX_BINS):
        shift = np.int32(shift + 1)
    for i in range(count):
        bins[i] = np.int32(np.int32(_bits(highest - keys[i] + offset) - nearest) >> shift)
    return int(span >> shift) + 1


@inlined
def _bits(value: np.float32) -> np.int32:
    """Floats that are not negative are in the same order as their bits."""
    return np.float32(value).view(np.int32)


@inlined
def _key_range(keys: Pointer, count: int) -> tuple[np.float32, np.float32]:
    """The lowest key and the highest. None may be NaN."""
    negated_lows, highs = splat(-keys[0]), splat(keys[0])
    minus_one, zero = splat(np.float32(-1)), splat(np.float32(0))
    for first in range(0, count - LANES + 1, LANES):
        lanes = load(keys + first)
        negated_lows, highs = larger(fma(lanes, minus_one, zero), negated_lows), larger(lanes, highs)
    lowest, highest = -lane_max(negated_lows), lane_max(highs)
    for i in range(count // LANES * LANES, count):
        lowest, highest = min(lowest, keys[i]), max(highest, keys[i])
    return lowest, highest


@inlined
def run_out(weights: Pointer, count: int, mass: float) -> tuple[int, float]:
    """Subtract the weights from `mass` in order. Return the index at which it runs out, and the mass left before it.

    If the mass never runs out, the index is that of the last positive weight.
    """
    found, remaining = 0, mass
    for index in range(count):
        if weights[index] > 0:
            found, remaining = index, mass
            mass -= weights[index]
            if mass < 0:
                break
    return found, remaining
