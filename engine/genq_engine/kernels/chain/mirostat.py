"""The cuts that each version of mirostat makes, given its state, mu."""

import math

import torch
from torch import Tensor

from genq_engine.kernels.batch import Summary
from genq_engine.kernels.chain.saturation import REMOVED
from genq_engine.kernels.chain.settings import MIROSTAT_FITTED, BatchSettings


def cut_v1(ranked: Tensor, settings: BatchSettings, vocab_size: int) -> None:
    """Fit Zipf's law to the best tokens, and keep the number of tokens that it predicts will give a surprise of mu."""
    best = ranked[:, :MIROSTAT_FITTED]
    ranks = torch.arange(1, best.shape[1], device=ranked.device)
    live = best[:, 1:] > REMOVED
    # A least-squares fit of the drop in logit against the step in log rank, from each token to the next.
    steps = (1 / ranks).log1p() * live
    drops = (best[:, :-1] - best[:, 1:]).where(live, 0)
    slope = ((steps * drops).sum(dim=1) / steps.square().sum(dim=1))[:, None]
    excess = slope - 1
    log_size = math.log(vocab_size)
    ratio = (excess / -torch.expm1(-excess * log_size)).where(excess != 0, 1 / log_size)
    log_keep = (ratio.log() + settings["mu"] * math.log(2)) / slope
    keep = log_keep.exp_().floor_().nan_to_num_(1).clamp_(min=1)
    ranked.masked_fill_(torch.arange(ranked.shape[1], device=ranked.device) >= keep, REMOVED)


def cut_v2(logits: Tensor, settings: BatchSettings, whole: Summary) -> None:
    """Remove every token whose surprise is above mu, except for the best token."""
    too_surprising = logits - whole.best < whole.mass.log() - settings["mu"] * math.log(2)
    too_surprising.scatter_(1, logits.argmax(dim=1, keepdim=True), False)
    logits.masked_fill_(too_surprising, REMOVED)
