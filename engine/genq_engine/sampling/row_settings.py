"""The numbers that the filters and the draw need of a row, and the same for many rows as columns."""

import math
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.transfer import upload
from genq_protocol import Sampling

# Outside this range float32 would divide by zero or by infinity. Below it the draw is greedy in any case.
COLDEST, HOTTEST = 1e-30, 1e30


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
    mu: float = 0.0
    draw: float = 0.0  # In [0, 1).

    @classmethod
    def of(cls, sampling: Sampling, vocab_size: int) -> Self:
        """`sampling` has its defaults filled in."""
        temperature = within_float32(sampling.temperature or 0)
        if sampling.mirostat:
            return cls(temperature=temperature, mirostat=sampling.mirostat)
        knobs = cls(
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
        is_greedy = temperature < COLDEST and not knobs.dynatemp_range
        # No other filter can remove the best token.
        return cls(top_k=1) if is_greedy and knobs.typical_p == 1 and knobs.xtc_threshold > 0.5 else knobs


def within_float32(value: float) -> float:
    return min(max(value, -HOTTEST), HOTTEST)


_OFF = RowSettings()


class Columns:
    """`columns["top_p"]` is a [rows, 1] float32 tensor."""

    def __init__(self, rows: list[RowSettings], device: torch.device) -> None:
        self.rows = rows
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        return self._table[:, RowSettings._fields.index(name), None]

    def use(self, name: str) -> bool:
        """Whether any row has this stage on. It is judged on the host, so asking never waits for the device."""
        off = getattr(_OFF, name)
        return any(getattr(row, name) != off for row in self.rows)

    @cached_property
    def _table(self) -> Tensor:
        return upload(np.array(self.rows, dtype=np.float32), self._device)
