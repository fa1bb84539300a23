"""The stages from top-n-sigma to temperature, as llama.cpp defines them. Each changes its logits in place.

Logits are [rows, columns] float32, and -inf where a token has been removed. Stages that need an order are given
only the best columns, in rank order, and a `Tail` for the rest. The others take the columns in any order in
which equal logits have rising ids.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.sampling.edits import LARGEST, saturated
from genq_engine.sampling.knobs import COLDEST, Columns

REMOVED = -torch.inf


class Tail(NamedTuple):
    """All that the filters need of the tokens that were not ranked. A gap is a logit less the row's best."""

    mass: Tensor | float = 0.0  # The sum of exp(gap).
    weighted_gaps: Tensor | float = 0.0  # The sum of exp(gap) * gap.

    @classmethod
    def of(cls, logits: Tensor, ranked_ids: Tensor, knobs: Columns) -> Self:
        gaps = _gaps(logits).scatter_(1, ranked_ids, -LARGEST)
        mass = gaps.exp()
        return cls(_sum(mass), _sum(gaps.mul_(mass)) if knobs.use("typical_p") else 0.0)


def top_n_sigma(logits: Tensor, knobs: Columns) -> None:
    live = logits > REMOVED
    count, gaps = _sum(live), _gaps(logits).mul_(live)
    scale = gaps.amin(dim=1, keepdim=True).clamp_(max=-1)  # So that the square of a saturated logit is finite.
    gaps.div_(scale)
    deviations = gaps.sub_(_sum(gaps) / count).mul_(live)
    sigma = deviations.norm(dim=1, keepdim=True) / count.sqrt() * -scale
    logits.masked_fill_(logits < _best(logits) - knobs["top_n_sigma"] * sigma, REMOVED)


def top_k(ranked: Tensor, knobs: Columns) -> None:
    ranked.masked_fill_(_places(ranked) >= knobs["top_k"], REMOVED)


def typical(ranked: Tensor, knobs: Columns, tail: Tail) -> Tensor:
    """Returns the rows for which this is the whole answer, since all of the tail is less typical than the cut."""
    gaps = _gaps(ranked)
    mass = gaps.exp()
    total = _sum(mass) + tail.mass
    # A token's surprise less the entropy is the mean gap less its own.
    above_mean = gaps - (_sum(gaps * mass) + tail.weighted_gaps) / total
    order = above_mean.abs().argsort(dim=1, stable=True)
    enough = mass.gather(1, order).cumsum_(dim=1) > knobs["typical_p"] * total
    removed = _after_first(enough & (_places(ranked) + 1 >= knobs["min_keep"])) & (knobs["typical_p"] < 1)
    ranked.masked_fill_(removed.scatter(1, order, removed), REMOVED)
    return (ranked[:, -1] == REMOVED) & (above_mean[:, -1] < 0)


def top_p(ranked: Tensor, knobs: Columns, tail: Tail) -> None:
    mass = _gaps(ranked).exp_().cumsum_(dim=1)
    enough = mass >= knobs["top_p"] * (mass[:, -1:] + tail.mass)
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
    logits.masked_fill_(removed & (_sum(live) - _sum(removed) >= knobs["min_keep"]), REMOVED)


def temperature(logits: Tensor, knobs: Columns) -> None:
    if knobs.use("dynatemp_range"):
        heat = _dynamic_temperature(logits, knobs)
    elif knobs.use("temperature"):
        heat = knobs["temperature"]
    else:
        return
    if any(row.temperature - row.dynatemp_range < COLDEST for row in knobs.rows):
        is_greedy = heat < COLDEST
        logits.masked_fill_(is_greedy & (_places(logits) != logits.argmax(dim=1, keepdim=True)), REMOVED)
        heat = heat.masked_fill(is_greedy, 1)
    logits.copy_(saturated(logits / heat, logits))


def _dynamic_temperature(logits: Tensor, knobs: Columns) -> Tensor:
    centre, reach, count = knobs["temperature"], knobs["dynatemp_range"], _sum(logits > REMOVED)
    low = (centre - reach).clamp_(min=0)
    gaps = _gaps(logits)
    mass = gaps.exp()
    total = _sum(mass)
    entropy = total.log() - _sum(gaps.mul_(mass)) / total
    heat = low + (centre + reach - low) * (entropy / count.log()).clamp_(0, 1) ** knobs["dynatemp_exponent"]
    return heat.where(count > 1, 1).where(reach > 0, centre)


def _after_first(enough: Tensor) -> Tensor:
    """Each row turns true once and stays so. The result turns true a column later."""
    return functional.pad(enough[:, :-1], (1, 0))


def _live_so_far(logits: Tensor) -> Tensor:
    return (logits > REMOVED).cumsum(dim=1)


def _gaps(logits: Tensor) -> Tensor:
    """Finite, so that a removed token's weight times its gap is 0."""
    return (logits - _best(logits)).clamp_(min=-LARGEST)


def _best(logits: Tensor) -> Tensor:
    return logits.amax(dim=1, keepdim=True)


def _sum(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True, dtype=torch.float32)


def _places(like: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device)
