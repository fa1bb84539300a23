"""The tokens of one row that are still in the running, and the sums and cuts from which the filters are built.

A token's gap is its logit minus the best one, and its weight is exp(gap). The sum of the weights is the mass.
"""

from typing import NamedTuple

import numpy as np

from genq_engine.kernels.cpu.compiler import inlined, reduction, routine
from genq_engine.kernels.cpu.outlining import never_inline
from genq_engine.kernels.cpu.ranking import best_few, last_needed
from genq_engine.kernels.cpu.scratch import Scratch
from genq_engine.kernels.cpu.search import find_within
from genq_engine.kernels.cpu.simd import Pointer, exp

INFINITY = np.float32(np.inf)
FEW = 128  # Up to this many of the best tokens are found faster by insertion than by bins.
RUN = 512  # A row is summed in runs of this many logits, whose weights stay in the first-level cache.

_LOWEST_LIVE = np.finfo(np.float32).min


class Tokens(NamedTuple):
    """In any order in which tied tokens have rising ids. Removed tokens may be among them, with the logit -inf.

    A cut writes its result to `work.logits` and `work.ids`, so it invalidates its input, unless that is the whole row.
    """

    logits: Pointer
    ids: Pointer
    length: int
    best: np.float32  # The highest logit.


@routine
def keep_few(tokens: Tokens, k: int, work: Scratch) -> Tokens:
    """Keep the k best tokens, in rank order. If any logit is NaN, so is the result's best."""
    never_inline()
    k = min(k, tokens.length)
    best_few(tokens.logits, tokens.ids, tokens.length, k, work.logits, work.ids)
    return Tokens(work.logits, work.ids, k, work.logits[0])


@routine
def keep_best(tokens: Tokens, k: int, work: Scratch) -> Tokens:
    never_inline()
    if k >= tokens.length:
        return tokens
    if k <= FEW:
        return keep_few(tokens, k, work)
    return _keep_through(tokens, tokens.logits, _place_of_rank(tokens.logits, tokens.length, k, work), work)


@routine
def find_from(tokens: Tokens, lowest_gap: float, work: Scratch) -> int:
    """Write the places of the live tokens whose gap reaches `lowest_gap` to `work.places`. Returns their number."""
    if lowest_gap > 0:  # No gap is positive, but beside a huge best logit this one would be rounded away.
        return 0
    floor = max(np.float32(tokens.best + lowest_gap), _LOWEST_LIVE)
    return find_within(tokens.logits, tokens.length, floor, INFINITY, work.places)


@routine
def keep_from(tokens: Tokens, lowest_gap: float, at_least: int, work: Scratch) -> Tokens:
    """Keep the tokens whose gap reaches `lowest_gap`, or the best `at_least` tokens if that is more."""
    never_inline()
    found = find_from(tokens, lowest_gap, work)
    if found < at_least:
        return keep_best(tokens, at_least, work)
    for i in range(found):
        place = work.places[i]
        work.logits[i], work.ids[i] = tokens.logits[place], tokens.ids[place]
    return Tokens(work.logits, work.ids, found, tokens.best)


@routine
def keep_leading(tokens: Tokens, keys: Pointer, mass: float, at_least: int, work: Scratch) -> Tokens:
    """In order of falling key, keep the fewest tokens that weigh more than `mass`, and no fewer than `at_least`."""
    never_inline()
    write_weights(tokens.logits, tokens.length, tokens.best, work.weights)
    last = last_needed(keys, tokens.length, mass, work)
    if at_least > 1:
        other = _place_of_rank(keys, tokens.length, at_least, work)
        if keys[other] < keys[last] or (keys[other] == keys[last] and other > last):
            last = other
    return _keep_through(tokens, keys, last, work)


@routine
def _place_of_rank(keys: Pointer, length: int, rank: int, work: Scratch) -> int:
    """The highest key has rank 1."""
    never_inline()
    for i in range(length):
        work.weights[i] = 1
    return last_needed(keys, length, rank - 0.5, work)


@routine
def _keep_through(tokens: Tokens, keys: Pointer, last: int, work: Scratch) -> Tokens:
    """In order of falling key, keep the tokens up to and including the one at the place `last`."""
    never_inline()
    last_key = keys[last]
    kept, best = 0, -INFINITY
    for i in range(find_within(keys, tokens.length, last_key, INFINITY, work.places)):
        place = work.places[i]
        if place <= last or keys[place] > last_key:
            logit = tokens.logits[place]
            work.logits[kept], work.ids[kept] = logit, tokens.ids[place]
            best = logit if logit > best else best
            kept += 1
    return Tokens(work.logits, work.ids, kept, best)


@routine
def write_weights(logits: Pointer, length: int, best: np.float32, weights: Pointer) -> None:
    never_inline()
    for i in range(length):
        weights[i] = exp(logits[i] - best)


@routine
def mass_of(tokens: Tokens, work: Scratch) -> float:
    """This also leaves the mass of each run in `work.sums`."""
    never_inline()
    mass = 0.0
    for run in range(-(-tokens.length // RUN)):
        length = min(RUN, tokens.length - run * RUN)
        write_weights(tokens.logits + run * RUN, length, tokens.best, work.weights)
        work.sums[run] = _sum(work.weights, length)
        mass += work.sums[run]
    return mass


@routine
def mass_and_mean_gap(tokens: Tokens, work: Scratch) -> tuple[float, float]:
    """The mean is weighted by probability."""
    never_inline()
    mass = weighted_gaps = 0.0
    for first in range(0, tokens.length, RUN):
        length = min(RUN, tokens.length - first)
        write_weights(tokens.logits + first, length, tokens.best, work.weights)
        mass += _sum(work.weights, length)
        weighted_gaps += np.float64(_weighted_gaps(tokens.logits + first, length, tokens.best, work.weights))
    return mass, weighted_gaps / mass


@inlined
def live_count(tokens: Tokens) -> int:
    count = 0
    for i in range(tokens.length):
        count += tokens.logits[i] > -INFINITY
    return count


@reduction
def deviation(tokens: Tokens) -> float:
    """The population standard deviation of the live logits. In float64, even a saturated one's square is finite."""
    count = gaps = squares = 0.0
    for i in range(tokens.length):
        is_live = tokens.logits[i] > -INFINITY
        gap = np.float64(tokens.logits[i]) - np.float64(tokens.best) if is_live else 0.0
        count += 1.0 if is_live else 0.0
        gaps += gap
        squares += gap * gap
    return float(np.sqrt(max(squares / count - (gaps / count) ** 2, 0.0)))


@reduction
def _sum(weights: Pointer, length: int) -> float:
    """In float64, because in float32 a weight of 1 would swallow those of the unlikely tokens."""
    total = 0.0
    for i in range(length):
        total += weights[i]
    return total


@reduction
def _weighted_gaps(logits: Pointer, length: int, best: np.float32, weights: Pointer) -> np.float32:
    total = np.float32(0)
    for i in range(length):
        total += weights[i] * (logits[i] - best) if weights[i] > 0 else np.float32(0)
    return total
