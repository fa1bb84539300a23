"""Mirostat holds the text's surprise near a target. Its state, mu, moves after every token."""

import math

from genq_engine.sampling.row_settings import within_float32
from genq_protocol import Sampling

_SMALLEST_FLOAT32 = 2**-149


def first_mu(sampling: Sampling) -> float:
    return within_float32(2 * sampling.mirostat_tau)


def next_mu(mu: float, probability: float, sampling: Sampling) -> float:
    """`probability` is the drawn token's probability among the tokens that were kept."""
    surprise = -math.log2(max(probability, _SMALLEST_FLOAT32))
    return within_float32(mu - sampling.mirostat_eta * (surprise - sampling.mirostat_tau))
