"""The stages from top-n-sigma to temperature, as llama.cpp defines them, and transformers' two cut-offs.

Each stage changes its logits in place. Logits are [rows, columns] float32. A removed token has -inf, and any other is
live. A parameter named `ranked` holds only each row's best tokens, best first. If tokens outside it are still live,
`whole` summarises the full rows. A parameter named `logits` may be in any order in which tied tokens have rising ids.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.kernels.batch import Summary
from genq_engine.kernels.chain.saturation import LARGEST, REMOVED, saturated
from genq_engine.kernels.chain.settings import MIN_TEMPERATURE, BatchSettings

if TYPE_CHECKING:
    from genq_engine.kernels.reference import Kernels


def top_n_sigma(logits: Tensor, settings: BatchSettings, whole: Summary) -> None:
    logits.masked_fill_(logits < whole.best - settings["top_n_sigma"] * whole.deviation, REMOVED)


def top_k(ranked: Tensor, settings: BatchSettings) -> None:
    ranked.masked_fill_(_column_numbers(ranked) >= settings["top_k"], REMOVED)


def typical(ranked: Tensor, settings: BatchSettings, whole: Summary | None, kernels: "Kernels") -> Tensor:
    """Returns a flag for each row: whether every token outside `ranked` is certain to be removed as well."""
    whole = whole or kernels.summarise(ranked)
    gaps = (ranked - whole.best).clamp_(min=-LARGEST)
    # A token's surprise differs from the entropy by as much as its gap differs from the mean gap.
    above_mean = gaps - whole.weighted_gaps / whole.mass
    _, order = kernels.top_k(-above_mean.abs(), ranked.shape[1])
    enough = gaps.exp_().gather(1, order).cumsum_(dim=1) > settings["typical_p"] * whole.mass
    enough &= _column_numbers(ranked) + 1 >= settings["min_keep"]
    removed = _after_first(enough) & (settings["typical_p"] < 1)
    ranked.masked_fill_(removed.scatter(1, order, removed), REMOVED)
    return (ranked[:, -1] == REMOVED) & (above_mean[:, -1] < 0)


def top_p(ranked: Tensor, settings: BatchSettings, whole: Summary | None) -> None:
    mass = (ranked - _best(ranked)).exp_().cumsum_(dim=1)
    enough = mass >= settings["top_p"] * (whole.mass if whole else mass[:, -1:])
    enough &= _live_so_far(ranked) >= settings["min_keep"]
    ranked.masked_fill_(_after_first(enough) & (settings["top_p"] < 1), REMOVED)


def min_p(logits: Tensor, settings: BatchSettings) -> None:
    """If any row sets `min_keep`, the logits must be in rank order."""
    removed = logits < _best(logits) + settings["min_p"].log()
    if settings.uses("min_keep"):
        removed &= _live_so_far(logits) > settings["min_keep"]
    logits.masked_fill_(removed, REMOVED)


def xtc(logits: Tensor, settings: BatchSettings) -> None:
    """Of the tokens whose probability reaches the threshold, remove all but the least likely."""
    live = logits > REMOVED
    top_choices = live & (logits.softmax(dim=1) >= settings["xtc_threshold"])
    # The search runs backwards, so that the higher id is kept on a tie.
    from_end = logits.where(top_choices, torch.inf).flip(1).argmin(dim=1, keepdim=True)
    removed = top_choices.scatter_(1, logits.shape[1] - 1 - from_end, False)
    leaves_enough = _count(live) - _count(removed) >= settings["min_keep"]
    logits.masked_fill_(removed & leaves_enough, REMOVED)


def temperature(logits: Tensor, settings: BatchSettings, kernels: "Kernels") -> None:
    if settings.uses("dynatemp_range"):
        divisor = _dynamic_temperature(logits, settings, kernels.summarise(logits))
    elif settings.uses("temperature"):
        divisor = settings["temperature"]
    else:
        return
    if any(row.temperature - row.dynatemp_range < MIN_TEMPERATURE for row in settings.rows):
        is_greedy = divisor < MIN_TEMPERATURE
        is_not_best = _column_numbers(logits) != logits.argmax(dim=1, keepdim=True)
        logits.masked_fill_(is_greedy & is_not_best, REMOVED)
        divisor = divisor.masked_fill(is_greedy, 1)
    if all(row.temperature - row.dynatemp_range >= 1 for row in settings.rows):  # Nothing can overflow.
        logits.div_(divisor)
    else:
        logits.copy_(saturated(logits / divisor, logits))


def epsilon_cutoff(logits: Tensor, settings: BatchSettings) -> None:
    _remove_below(logits, settings["epsilon_cutoff"])


def eta_cutoff(logits: Tensor, settings: BatchSettings, whole: Summary) -> None:
    eta = settings["eta_cutoff"]
    _remove_below(logits, eta.minimum(eta.sqrt() * (-_entropy(whole)).exp()))


def _remove_below(logits: Tensor, probability: Tensor) -> None:
    """The best token always stays."""
    logits.masked_fill_((logits.softmax(dim=1) < probability) & (logits < _best(logits)), REMOVED)


def _entropy(whole: Summary) -> Tensor:
    return whole.mass.log() - whole.weighted_gaps / whole.mass


def _dynamic_temperature(logits: Tensor, settings: BatchSettings, whole: Summary) -> Tensor:
    """A temperature within each row's range, which is higher the more even the row's distribution is."""
    centre, reach = settings["temperature"], settings["dynatemp_range"]
    lowest = (centre - reach).clamp_(min=0)
    highest = centre + reach
    count = _count(logits > REMOVED)
    relative_entropy = (_entropy(whole) / count.log()).clamp_(0, 1)
    dynamic = lowest + (highest - lowest) * relative_entropy ** settings["dynatemp_exponent"]
    return dynamic.where(count > 1, 1).where(reach > 0, centre)


def _after_first(enough: Tensor) -> Tensor:
    """Flag the columns after each row's first true one. `enough` must stay true from that column on."""
    return functional.pad(enough[:, :-1], (1, 0))


def _live_so_far(logits: Tensor) -> Tensor:
    return (logits > REMOVED).cumsum(dim=1)


def _best(logits: Tensor) -> Tensor:
    return logits.amax(dim=1, keepdim=True)


def _count(flags: Tensor) -> Tensor:
    return flags.sum(dim=1, keepdim=True, dtype=torch.float32)


def _column_numbers(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device)
