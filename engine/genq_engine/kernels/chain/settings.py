"""The settings that the filters and the draw use, for one row of logits and for a batch of rows."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.transfer import upload

# Dividing by a lower temperature would be dividing by zero in float32. The draw is greedy by then in any case.
MIN_TEMPERATURE = 1e-30
MIROSTAT_FITTED = 100  # Mirostat 1 fits Zipf's law to this many of the best tokens.


class FilterSettings(NamedTuple):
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


_OFF = FilterSettings()


class BatchSettings:
    """The settings of several rows. `settings["top_p"]` is a [rows, 1] float32 tensor on the device."""

    def __init__(self, rows: Sequence[FilterSettings], device: torch.device) -> None:
        self.rows = rows
        self._device = device

    def __getitem__(self, name: str) -> Tensor:
        return self._table[:, FilterSettings._fields.index(name), None]

    def uses(self, name: str) -> bool:
        """Whether any row turns this stage on. The answer comes from the host, so it never waits for the device."""
        off = getattr(_OFF, name)
        return any(getattr(row, name) != off for row in self.rows)

    @cached_property
    def _table(self) -> Tensor:
        return upload(np.array(self.rows, dtype=np.float32), self._device)
