"""DRY: penalises each token that would extend a repeat of the text just written."""

import math
from collections.abc import Sequence

import numpy as np

from genq_engine.kernels.chain.edits import Edit
from genq_engine.sampling.breakers import Breakers
from genq_protocol import Sampling

_LOG_OF_LARGEST_FLOAT32 = 88.7228391


class Dry:
    """For each distance d, tracks the run: how many of the text's last tokens equal the tokens d places before them.

    A new token either lengthens or resets each run, which takes one vector operation over the window.
    """

    def __init__(self, sampling: Sampling, breakers: Breakers, prompt: Sequence[int]) -> None:
        self._multiplier = sampling.dry_multiplier
        self._base = sampling.dry_base
        self._allowed_length = sampling.dry_allowed_length
        # A larger exponent would overflow float32. 0 means that there is no limit.
        self._max_exponent = math.floor(_LOG_OF_LARGEST_FLOAT32 / math.log(self._base)) if self._base > 1.000001 else 0
        self._window_size = None if sampling.dry_penalty_last_n < 0 else sampling.dry_penalty_last_n
        self._breakers = breakers
        self._history = list(prompt[-self._window_size :] if self._window_size else prompt)
        self._last_breaker = breakers.last_in(self._history, 0)
        # Both are indexed by distance from the end of the text.
        self._window = np.array(self._history[::-1], dtype=np.int32)
        self._runs = np.array(_shared_starts(self._history[::-1]), dtype=np.int32)

    @staticmethod
    def wanted_by(sampling: Sampling) -> bool:
        return bool(sampling.dry_multiplier and sampling.dry_penalty_last_n)

    def push(self, token_id: int) -> None:
        self._history.append(token_id)
        self._window = np.concatenate([[token_id], self._window], dtype=np.int32)[: self._window_size]
        if len(self._runs) < len(self._window):
            self._runs = np.concatenate([self._runs, [0]], dtype=np.int32)
        self._runs = (self._runs + 1) * (self._window == token_id)
        # Only a breaker that ends at this token is new. It replaces the last breaker, unless that one starts later.
        last_start = self._last_breaker.start if self._last_breaker else 0
        first = max(len(self._history) - self._breakers.longest, last_start)
        self._last_breaker = self._breakers.last_in(self._history, first) or self._last_breaker

    def edit(self) -> Edit | None:
        size = len(self._window)
        limit = self._longest_repeat()
        if limit < self._allowed_length or size <= self._allowed_length:
            return None
        distances = (self._runs[1 : size - self._allowed_length + 1] >= self._allowed_length).nonzero()[0] + 1
        if not len(distances):
            return None
        # A run may have begun before what is now the window.
        repeats = np.minimum(self._runs[distances], size - distances)
        # The token that followed each earlier occurrence is penalised, by the longest repeat that it would extend.
        token_ids, longest = _largest_for_each(self._window[distances - 1], repeats)
        penalised = ~self._breakers.is_whole[token_ids]
        largest_exponent = min(limit - self._allowed_length, self._max_exponent or size)
        exponents = np.minimum(longest[penalised] - self._allowed_length, largest_exponent)
        with np.errstate(over="ignore"):
            return Edit(token_ids[penalised], self._multiplier * float(self._base) ** exponents)

    def _longest_repeat(self) -> int:
        """A repeat cannot reach back past the last breaker, or past the start of the window."""
        breaker = self._last_breaker
        if breaker and breaker.start >= len(self._history) - len(self._window):
            return len(self._history) - breaker.stop
        return len(self._window)


def _largest_for_each(token_ids: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct tokens, and the largest length that each has. One sort is several times faster than `np.unique`."""
    pairs = token_ids.astype(np.int64) << 32 | lengths
    pairs.sort()
    sorted_ids = pairs >> 32
    is_last = np.concatenate([sorted_ids[:-1] != sorted_ids[1:], [True]])
    return sorted_ids[is_last], pairs[is_last] & 0xFFFFFFFF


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
