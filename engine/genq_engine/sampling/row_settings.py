"""The settings that the filters and the draw use, for one row of logits and for a batch of rows."""

import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.transfer import upload
from genq_protocol import Sampling

# Dividing by a lower temperature would be dividing by zero in float32. The draw is greedy by then in any case.
MIN_TEMPERATURE = 1e-30
_MAX_SETTING = 1e30  # Settings are clamped to this size, so that float32 keeps them finite.


class RowSettings(NamedTuple):
    """Each default turns its stage off."""

    top_n_sigma: float = 0.0
    top_k: int = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    min_keep: int = 1
    xtc_threshold: float = math.inf
    temperature: float = 1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    mirostat: int = 0
    mu: float = 0.0  # Mirostat's state.
    draw: float = 0.0  # The random number, in [0, 1), that picks the token.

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


_OFF = RowSettings()


class BatchSettings:
    """The settings of several rows. `settings["top_p"]` is a [rows, 1] float32 tensor on the device."""

    def __init__(self, rows: list[RowSettings], device: torch.device) -> None:
        self.rows = rows
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        return self._table[:, RowSettings._fields.index(name), None]

    def uses(self, name: str) -> bool:
        """Whether any row turns this stage on. The answer comes from the host, so it never waits for the device."""
        off = getattr(_OFF, name)
        return any(getattr(row, name) != off for row in self.rows)

    @cached_property
    def _table(self) -> Tensor:
        return upload(np.array(self.rows, dtype=np.float32), self._device)
