"""DRY: penalises each token that would extend a repeat of the text just written."""

import math
from collections.abc import Sequence

import numpy as np

from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.edits import Edit
from genq_protocol import Sampling

_LOG_OF_LARGEST_FLOAT32 = 88.7228391


class Dry:
    """Keeps, for each distance back, how many tokens the end of the text shares with the text that far before.

    A new token lengthens or resets each of those runs, which is one vector operation over the window.
    """

    def __init__(self, sampling: Sampling, breakers: Breakers, prompt: Sequence[int]) -> None:
        self._multiplier, self._base = sampling.dry_multiplier, sampling.dry_base
        self._allowed = sampling.dry_allowed_length
        self._largest_exponent = self._base > 1.000001 and math.floor(_LOG_OF_LARGEST_FLOAT32 / math.log(self._base))
        self._size = None if sampling.dry_penalty_last_n < 0 else sampling.dry_penalty_last_n
        self._breakers = breakers
        self._history = list(prompt[-self._size :] if self._size else prompt)
        self._breaker = breakers.last_in(self._history, 0)
        # Both are indexed by distance from the end of the text.
        self._window = np.array(self._history[::-1], dtype=np.int32)
        self._runs = np.array(_shared_starts(self._history[::-1]), dtype=np.int32)

    @staticmethod
    def wanted_by(sampling: Sampling) -> bool:
        return bool(sampling.dry_multiplier and sampling.dry_penalty_last_n)

    def push(self, token_id: int) -> None:
        self._history.append(token_id)
        self._window = np.concatenate([[token_id], self._window], dtype=np.int32)[: self._size]
        if len(self._runs) < len(self._window):
            self._runs = np.concatenate([self._runs, [0]], dtype=np.int32)
        self._runs = (self._runs + 1) * (self._window == token_id)
        # Only a breaker that ends here is new, and it counts unless the last one starts later.
        first = max(len(self._history) - self._breakers.longest, self._breaker.start if self._breaker else 0)
        self._breaker = self._breakers.last_in(self._history, first) or self._breaker

    def edit(self) -> Edit | None:
        size, length = len(self._window), len(self._history)
        limit = length - self._breaker.stop if self._breaker and self._breaker.start >= length - size else size
        if limit < self._allowed or size <= self._allowed:
            return None
        distances = np.flatnonzero(self._runs[1 : size - self._allowed + 1] >= self._allowed) + 1
        if not len(distances):
            return None
        # A run may have begun before what is now the window.
        repeats = np.minimum(self._runs[distances], size - distances).clip(max=limit)
        token_ids, places = np.unique(self._window[distances - 1], return_inverse=True)
        longest = np.zeros(len(token_ids), dtype=repeats.dtype)
        np.maximum.at(longest, places, repeats)
        penalised = ~self._breakers.is_whole[token_ids]
        exponents = (longest[penalised] - self._allowed).clip(max=self._largest_exponent or size)
        with np.errstate(over="ignore"):
            return Edit(token_ids[penalised], self._multiplier * float(self._base) ** exponents)


def _shared_starts(items: list[int]) -> list[int]:
    """For each offset, how many items from there on equal those at the start: the Z-algorithm, in linear time."""
    shared = [0] * len(items)
    left = right = 0
    for offset in range(1, len(items)):
        length = min(shared[offset - left], right - offset) if offset < right else 0
        while offset + length < len(items) and items[length] == items[offset + length]:
            length += 1
        shared[offset] = length
        if offset + length > right:
            left, right = offset, offset + length
    return shared
