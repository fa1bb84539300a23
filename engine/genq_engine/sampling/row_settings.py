"""From a job's fields to the numbers that the filters and the draw use."""

import math
from typing import Self

from genq_engine.kernels.chain.settings import MIN_TEMPERATURE, FilterSettings
from genq_protocol import Sampling

_MAX_SETTING = 1e30  # Settings are clamped to this size, so that float32 keeps them finite.


class RowSettings(FilterSettings):
    __slots__ = ()

    @classmethod
    def of(cls, sampling: Sampling, vocab_size: int) -> Self:
        """`sampling` must have its defaults filled in."""
        temperature = within_float32(sampling.temperature or 0)
        if sampling.mirostat:
            return cls(temperature=temperature, mirostat=sampling.mirostat)
        settings = cls(
            top_n_sigma=within_float32(max(sampling.top_n_sigma, 0)),
            top_k=sampling.top_k if sampling.top_k and 0 < sampling.top_k < vocab_size else 0,
            typical_p=sampling.typical_p or 0.0,
            top_p=sampling.top_p or 0.0,
            min_p=sampling.min_p or 0.0,
            min_keep=max(sampling.min_keep, 1),
            xtc_threshold=sampling.xtc_threshold if sampling.xtc_probability else math.inf,
            temperature=temperature,
            dynatemp_range=within_float32(sampling.dynatemp_range),
            dynatemp_exponent=within_float32(sampling.dynatemp_exponent),
        )
        is_greedy = temperature < MIN_TEMPERATURE and not settings.dynatemp_range
        # Only typical-p and XTC can remove the best token. Without them, a greedy row needs no other filter.
        keeps_best = settings.typical_p == 1 and settings.xtc_threshold > 0.5
        return cls(top_k=1) if is_greedy and keeps_best else settings


def within_float32(value: float) -> float:
    return min(max(value, -_MAX_SETTING), _MAX_SETTING)
