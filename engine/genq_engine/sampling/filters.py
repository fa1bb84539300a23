"""The stages from top-n-sigma to temperature, as llama.cpp defines them, and transformers' two cut-offs.

Each changes its logits in place. Logits are [rows, columns] float32, and -inf where a token has been removed. Stages
that need an order are given only the best columns, in rank order, and a summary of the `whole` row if the rest are
still live. The others take the columns in any order in which equal logits have rising ids.
"""

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Summary
from genq_engine.sampling.edits import LARGEST, saturated
from genq_engine.sampling.row_settings import COLDEST, Columns

REMOVED = -torch.inf


def top_n_sigma(logits: Tensor, knobs: Columns, whole: Summary) -> None:
    logits.masked_fill_(logits < whole.best - knobs["top_n_sigma"] * whole.deviation, REMOVED)


def top_k(ranked: Tensor, knobs: Columns) -> None:
    ranked.masked_fill_(_places(ranked) >= knobs["top_k"], REMOVED)


def typical(ranked: Tensor, knobs: Columns, whole: Summary | None, kernels: Kernels) -> Tensor:
    """Returns the rows for which this is the answer, since every unranked token is less typical than the cut."""
    whole = whole or kernels.summarise(ranked)
    gaps = (ranked - whole.best).clamp_(min=-LARGEST)
    # A token's surprise less the entropy is the mean gap less its own.
    above_mean = gaps - whole.weighted_gaps / whole.mass
    _, order = kernels.top_k(-above_mean.abs(), ranked.shape[1])
    enough = gaps.exp_().gather(1, order).cumsum_(dim=1) > knobs["typical_p"] * whole.mass
    removed = _after_first(enough & (_places(ranked) + 1 >= knobs["min_keep"])) & (knobs["typical_p"] < 1)
    ranked.masked_fill_(removed.scatter(1, order, removed), REMOVED)
    return (ranked[:, -1] == REMOVED) & (above_mean[:, -1] < 0)


def top_p(ranked: Tensor, knobs: Columns, whole: Summary | None) -> None:
    mass = (ranked - _best(ranked)).exp_().cumsum_(dim=1)
    enough = mass >= knobs["top_p"] * (whole.mass if whole else mass[:, -1:])
    enough &= _live_so_far(ranked) >= knobs["min_keep"]
    ranked.masked_fill_(_after_first(enough) & (knobs["top_p"] < 1), REMOVED)


def min_p(logits: Tensor, knobs: Columns) -> None:
    """It needs rank order only with `min_keep`."""
    removed = logits < _best(logits) + knobs["min_p"].log()
    if knobs.use("min_keep"):
        removed &= _live_so_far(logits) > knobs["min_keep"]
    logits.masked_fill_(removed, REMOVED)


def xtc(logits: Tensor, knobs: Columns) -> None:
    live = logits > REMOVED
    top_choices = live & (logits.softmax(dim=1) >= knobs["xtc_threshold"])
    least = logits.where(top_choices, torch.inf).flip(1).argmin(dim=1, keepdim=True)  # The higher id on a tie.
    removed = top_choices.scatter_(1, logits.shape[1] - 1 - least, False)
    logits.masked_fill_(removed & (_count(live) - _count(removed) >= knobs["min_keep"]), REMOVED)


def temperature(logits: Tensor, knobs: Columns, kernels: Kernels) -> None:
    if knobs.use("dynatemp_range"):
        heat = _dynamic_temperature(logits, knobs, kernels.summarise(logits))
    elif knobs.use("temperature"):
        heat = knobs["temperature"]
    else:
        return
    if any(row.temperature - row.dynatemp_range < COLDEST for row in knobs.rows):
        is_greedy = heat < COLDEST
        logits.masked_fill_(is_greedy & (_places(logits) != logits.argmax(dim=1, keepdim=True)), REMOVED)
        heat = heat.masked_fill(is_greedy, 1)
    if all(row.temperature - row.dynatemp_range >= 1 for row in knobs.rows):  # Nothing can overflow.
        logits.div_(heat)
    else:
        logits.copy_(saturated(logits / heat, logits))


def epsilon_cutoff(logits: Tensor, knobs: Columns) -> None:
    _remove_below(logits, knobs["epsilon_cutoff"])


def eta_cutoff(logits: Tensor, knobs: Columns, whole: Summary) -> None:
    eta = knobs["eta_cutoff"]
    _remove_below(logits, eta.minimum(eta.sqrt() * (-_entropy(whole)).exp()))


def _remove_below(logits: Tensor, probability: Tensor) -> None:
    """The best token always stays."""
    logits.masked_fill_((logits.softmax(dim=1) < probability) & (logits < _best(logits)), REMOVED)


def _entropy(whole: Summary) -> Tensor:
    return whole.mass.log() - whole.weighted_gaps / whole.mass


def _dynamic_temperature(logits: Tensor, knobs: Columns, whole: Summary) -> Tensor:
    centre, reach, count = knobs["temperature"], knobs["dynatemp_range"], _count(logits > REMOVED)
    low = (centre - reach).clamp_(min=0)
    heat = low + (centre + reach - low) * (_entropy(whole) / count.log()).clamp_(0, 1) ** knobs["dynatemp_exponent"]
    return heat.where(count > 1, 1).where(reach > 0, centre)


def _after_first(enough: Tensor) -> Tensor:
    """Each row turns true once and stays so. The result turns true a column later."""
    return functional.pad(enough[:, :-1], (1, 0))


def _live_so_far(logits: Tensor) -> Tensor:
    return (logits > REMOVED).cumsum(dim=1)


def _best(logits: Tensor) -> Tensor:
    return logits.amax(dim=1, keepdim=True)


def _count(flags: Tensor) -> Tensor:
    return flags.sum(dim=1, keepdim=True, dtype=torch.float32)


def _places(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device)
