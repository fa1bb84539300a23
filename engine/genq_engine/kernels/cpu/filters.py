"""The filters and the draw for one row. `kernels/chain/` defines what they must compute."""

import math
from typing import cast

import numpy as np

from genq_engine.kernels.chain.settings import MIN_TEMPERATURE, MIROSTAT_FITTED, FilterSettings
from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.edits import saturated
from genq_engine.kernels.cpu.outlining import never_inline
from genq_engine.kernels.cpu.ranking import best_few, last_needed, run_out
from genq_engine.kernels.cpu.scratch import Scratch
from genq_engine.kernels.cpu.simd import Pointer
from genq_engine.kernels.cpu.tokens import (
    FEW,
    INFINITY,
    RUN,
    Tokens,
    deviation,
    find_from,
    keep_best,
    keep_few,
    keep_from,
    keep_leading,
    live_count,
    mass_and_mean_gap,
    mass_of,
    write_weights,
)

_ONE = cast(int, np.int64(1))  # For a literal 1, numba would compile a second copy of the routine that takes it.
_JUST_UNDER_ONE = 1 - 2**-50  # A sum that reaches a mass exceeds this share of it.


@routine
def run_filters(row: Pointer, size: int, settings: FilterSettings, work: Scratch) -> Tokens:
    """If the row has a NaN, or its best logit is not finite, then the result's best logit is not finite."""
    top_k = int(settings.top_k)
    has_small_top_k = 0 < top_k <= FEW
    # One pass finds the best logit, any NaN, and the whole of a small top-k.
    few = keep_few(Tokens(row, work.counting, size, INFINITY), top_k if has_small_top_k else _ONE, work)
    if not math.isfinite(few.best):
        return few
    whole = Tokens(row, work.counting, size, few.best)
    if settings.mirostat:
        return _mirostat(_divide(whole, settings.temperature, work), settings, work)

    at_least = int(min(settings.min_keep, size))
    tokens = few if has_small_top_k else whole
    # Top-n-sigma and top-k both cut in rank order, so it does not matter which cuts first.
    if settings.top_n_sigma:
        tokens = keep_from(tokens, -settings.top_n_sigma * deviation(whole), _ONE, work)
    if top_k:
        tokens = keep_best(tokens, top_k, work)
    if settings.typical_p < 1:
        tokens = _typical(tokens, settings.typical_p, at_least, work)
    if settings.top_p < 1:
        tokens = _top_p(tokens, settings.top_p, at_least, work)
    if settings.min_p:
        tokens = keep_from(tokens, math.log(settings.min_p), at_least, work)
    if settings.xtc_threshold <= 1:
        tokens = _xtc(tokens, settings.xtc_threshold, at_least, work)
    temperature = _dynamic_temperature(tokens, settings, work) if settings.dynatemp_range else settings.temperature
    tokens = _divide(tokens, temperature, work)
    if settings.epsilon_cutoff:
        tokens = _remove_below(tokens, settings.epsilon_cutoff, work)
    if settings.eta_cutoff:
        eta = settings.eta_cutoff
        tokens = _remove_below(tokens, min(eta, math.sqrt(eta) * math.exp(-_entropy(tokens, work))), work)
    return tokens


@routine
def draw(tokens: Tokens, settings: FilterSettings, work: Scratch) -> tuple[int, float]:
    """The first token at which the cumulative probability exceeds the row's draw, and that token's probability."""
    mass = mass_of(tokens, work)
    if _draws_in_rank_order(settings):
        write_weights(tokens.logits, tokens.length, tokens.best, work.weights)
        place = last_needed(tokens.logits, tokens.length, settings.draw * mass, work)
        return tokens.ids[place], work.weights[place] / mass
    run, remaining = run_out(work.sums, -(-tokens.length // RUN), settings.draw * mass)
    length = min(RUN, tokens.length - run * RUN)
    write_weights(tokens.logits + run * RUN, length, tokens.best, work.weights)
    offset, _ = run_out(work.weights, length, remaining)
    return tokens.ids[run * RUN + offset], work.weights[offset] / mass


@inlined
def _draws_in_rank_order(settings: FilterSettings) -> bool:
    """The order decides which token a seed gives. The reference draws in rank order whenever it ranks the tokens."""
    for_min_p = settings.min_p > 0 and settings.min_keep > 1
    return settings.top_k > 0 or settings.typical_p < 1 or settings.top_p < 1 or for_min_p or settings.mirostat == 1


@inlined
def _negligible_gap(tokens: Tokens, spare_mass: float) -> float:
    """The tokens with a lower gap than this weigh less than `spare_mass` together, however many they are."""
    return math.log(spare_mass / tokens.length)


@routine
def _typical(tokens: Tokens, typical_p: float, at_least: int, work: Scratch) -> Tokens:
    mass, mean_gap = mass_and_mean_gap(tokens, work)
    # Tokens that are further below the mean than the best one is above it come last, in rank order.
    lowest_gap = min(_negligible_gap(tokens, (1 - typical_p) * mass), 2 * mean_gap)
    tokens = keep_from(tokens, lowest_gap, at_least, work)
    # A token's surprise differs from the entropy by as much as its gap differs from the mean gap.
    for i in range(tokens.length):
        work.keys[i] = -abs(tokens.logits[i] - tokens.best - np.float32(mean_gap))
    return keep_leading(tokens, work.keys, typical_p * mass, at_least, work)


@routine
def _top_p(tokens: Tokens, top_p: float, at_least: int, work: Scratch) -> Tokens:
    mass = mass_of(tokens, work)
    tokens = keep_from(tokens, _negligible_gap(tokens, (1 - top_p) * mass), at_least, work)
    return keep_leading(tokens, tokens.logits, top_p * mass * _JUST_UNDER_ONE, at_least, work)


@routine
def _xtc(tokens: Tokens, threshold: float, at_least: int, work: Scratch) -> Tokens:
    """Of the tokens whose probability reaches the threshold, remove all but the last in rank order."""
    top_choices = find_from(tokens, math.log(threshold * mass_of(tokens, work)), work)
    if top_choices < 2 or live_count(tokens) - (top_choices - 1) < at_least:
        return tokens
    for i in range(tokens.length):
        work.logits[i] = tokens.logits[i]
    survivor, lowest = work.places[0], INFINITY
    for i in range(top_choices):
        place = work.places[i]
        if work.logits[place] <= lowest:
            survivor, lowest = place, work.logits[place]
        work.logits[place] = -INFINITY
    work.logits[survivor] = lowest
    return Tokens(work.logits, tokens.ids, tokens.length, lowest)


@routine
def _dynamic_temperature(tokens: Tokens, settings: FilterSettings, work: Scratch) -> float:
    count = live_count(tokens)
    if count == 1:
        return 1.0
    lowest = max(settings.temperature - settings.dynatemp_range, 0.0)
    highest = settings.temperature + settings.dynatemp_range
    relative_entropy = min(max(_entropy(tokens, work) / math.log(count), 0.0), 1.0)
    return lowest + (highest - lowest) * math.pow(relative_entropy, settings.dynatemp_exponent)


@routine
def _divide(tokens: Tokens, temperature: float, work: Scratch) -> Tokens:
    never_inline()
    if temperature < MIN_TEMPERATURE:
        return keep_few(tokens, _ONE, work)
    if temperature == 1:
        return tokens
    divisor = np.float32(temperature)
    for i in range(tokens.length):
        logit = tokens.logits[i]
        work.logits[i] = saturated(logit / divisor) if logit > -INFINITY else logit
    return Tokens(work.logits, tokens.ids, tokens.length, saturated(tokens.best / divisor))


@routine
def _remove_below(tokens: Tokens, probability: float, work: Scratch) -> Tokens:
    """The tokens with the best logit always stay."""
    lowest_gap = min(math.log(probability * mass_of(tokens, work)), 0.0)
    return keep_from(tokens, lowest_gap, _ONE, work)


@routine
def _entropy(tokens: Tokens, work: Scratch) -> float:
    mass, mean_gap = mass_and_mean_gap(tokens, work)
    return math.log(mass) - mean_gap


@routine
def _mirostat(tokens: Tokens, settings: FilterSettings, work: Scratch) -> Tokens:
    mu_in_nats = settings.mu * math.log(2)
    if settings.mirostat == 2:
        return keep_from(tokens, math.log(mass_of(tokens, work)) - mu_in_nats, _ONE, work)
    slope = _zipf_slope(tokens, work)
    excess, log_size = slope - 1, math.log(tokens.length)
    ratio = excess / -math.expm1(-excess * log_size) if excess else 1 / log_size
    keep = math.exp((math.log(ratio) + mu_in_nats) / slope)
    return keep_best(tokens, int(min(keep, tokens.length)) if keep >= 1 else _ONE, work)


@routine
def _zipf_slope(tokens: Tokens, work: Scratch) -> float:
    """A least-squares fit of the drop in logit against the step in log rank. With one live token, it is NaN."""
    fitted, ranked = min(MIROSTAT_FITTED, tokens.length), work.keys
    best_few(tokens.logits, tokens.ids, tokens.length, fitted, ranked, work.places)
    products = squares = 0.0
    for rank in range(1, fitted):
        if ranked[rank] > -INFINITY:
            step = math.log1p(1 / rank)
            products += step * (np.float64(ranked[rank - 1]) - ranked[rank])
            squares += step * step
    return products / squares
