"""Mirostat holds the text's surprise near a target. Its state, mu, moves after every token."""

import math

import torch
from torch import Tensor

from genq_engine.kernels.batch import Summary
from genq_engine.sampling.filters import REMOVED
from genq_engine.sampling.row_settings import Columns, within_float32
from genq_protocol import Sampling

_FITTED = 100
_SMALLEST_FLOAT32 = 2**-149


def cut_1(ranked: Tensor, knobs: Columns, vocab_size: int) -> None:
    """Fit Zipf's law to the best tokens, and keep as many as it says will give a surprise of mu."""
    best = ranked[:, :_FITTED]
    ranks = torch.arange(1, best.shape[1], device=ranked.device)
    live = best[:, 1:] > REMOVED
    steps, drops = (1 / ranks).log1p() * live, (best[:, :-1] - best[:, 1:]).where(live, 0)
    slope = ((steps * drops).sum(dim=1) / steps.square().sum(dim=1))[:, None]
    excess, log_size = slope - 1, math.log(vocab_size)
    ratio = (excess / -torch.expm1(-excess * log_size)).where(excess != 0, 1 / log_size)
    keep = ((ratio.log() + knobs["mu"] * math.log(2)) / slope).exp_().floor_().nan_to_num_(1).clamp_(min=1)
    ranked.masked_fill_(torch.arange(ranked.shape[1], device=ranked.device) >= keep, REMOVED)


def cut_2(logits: Tensor, knobs: Columns, whole: Summary) -> None:
    too_surprising = logits - whole.best < whole.mass.log() - knobs["mu"] * math.log(2)
    logits.masked_fill_(too_surprising.scatter_(1, logits.argmax(dim=1, keepdim=True), False), REMOVED)


def first_mu(sampling: Sampling) -> float:
    return within_float32(2 * sampling.mirostat_tau)


def next_mu(mu: float, probability: float, sampling: Sampling) -> float:
    """`probability` is that of the drawn token, among those kept."""
    surprise = -math.log2(max(probability, _SMALLEST_FLOAT32))
    return within_float32(mu - sampling.mirostat_eta * (surprise - sampling.mirostat_tau))
