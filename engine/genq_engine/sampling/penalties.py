"""The repeat, frequency and presence penalties, from token counts that are updated as their window slides."""

from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from genq_engine.kernels.chain.edits import Edit
from genq_protocol import Sampling


class Penalties:
    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._window_size = sampling.repeat_last_n or 0  # A negative size covers the whole text.
        self._window: deque[int] = deque()  # For each token in the window, its index in the two arrays below.
        self._index_of: dict[int, int] = {}
        self._token_ids, self._counts = array("q"), array("q")
        if sampling.penalize_prompt:
            for token_id in prompt[-self._window_size :] if self._window_size > 0 else prompt:
                self.push(token_id)

    @staticmethod
    def wanted_by(sampling: Sampling) -> bool:
        is_set = sampling.repeat_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        return bool(is_set and sampling.repeat_last_n)

    def push(self, token_id: int) -> None:
        index = self._index_of.setdefault(token_id, len(self._counts))
        if index == len(self._counts):
            self._token_ids.append(token_id)
            self._counts.append(0)
        self._counts[index] += 1
        if self._window_size > 0:
            self._window.append(index)
            if len(self._window) > self._window_size:
                self._counts[self._window.popleft()] -= 1

    def edit(self) -> Edit:
        sampling = self._sampling
        counts = np.array(self._counts)
        seen = counts > 0
        with np.errstate(over="ignore"):
            amounts = counts[seen] * sampling.frequency_penalty + sampling.presence_penalty
        return Edit(np.array(self._token_ids)[seen], amounts, sampling.repeat_penalty or 1.0)
