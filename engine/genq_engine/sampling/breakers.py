"""DRY's sequence breakers: from the strings that a job gives, to the runs of tokens that spell them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from genq_engine.frontend.text.vocabulary import Vocabulary

_LONGEST_STRING = 40  # Bytes
_LONGEST_TAIL = 20  # Tokens

# Any of these tokens, followed by just these. Thousands of tokens can begin one string, and they share the rest.
Spelling = tuple[Sequence[int] | np.ndarray, tuple[int, ...]]


class Breakers:
    def __init__(self, spellings: Iterable[Spelling], vocab_size: int) -> None:
        self.is_whole = np.zeros(vocab_size, dtype=bool)  # By token id: it is a breaker all by itself.
        self._heads: dict[tuple[int, ...], list[Sequence[int] | np.ndarray]] = defaultdict(list)
        for heads, tail in spellings:
            if tail:
                self._heads[tail].append(heads)
            else:
                self.is_whole[heads] = True
        self._tail_lengths = sorted(set(map(len, self._heads)), reverse=True)
        self._second_tokens = {tail[0] for tail in self._heads}
        self.longest = 1 + max(self._tail_lengths, default=0)

    def last_in(self, token_ids: Sequence[int], first: int) -> range | None:
        """The breaker that starts last, at `first` or later. Of several that start there, the longest."""
        for start in range(len(token_ids) - 1, max(first, 0) - 1, -1):
            if start + 1 < len(token_ids) and token_ids[start + 1] in self._second_tokens:
                for length in self._tail_lengths:
                    tail = tuple(token_ids[start + 1 : start + 1 + length])
                    if any(token_ids[start] in heads for heads in self._heads.get(tail, ())):
                        return range(start, start + 1 + len(tail))
            if self.is_whole[token_ids[start]]:
                return range(start, start + 1)
        return None


@lru_cache(maxsize=32)
def breakers_for(strings: tuple[str, ...], vocabulary: Vocabulary) -> Breakers:
    found = (_spellings(string.encode()[:_LONGEST_STRING], vocabulary) for string in strings)
    return Breakers((spelling for spellings in found for spelling in spellings), vocabulary.size)


@lru_cache(maxsize=256)
def _spellings(string: bytes, vocabulary: Vocabulary) -> list[Spelling]:
    starts = tuple(string[:cut] for cut in range(1, len(string)))
    heads: dict[bytes, list[int]] = defaultdict(list)  # By how much of the string they hold.
    for token_id, piece in enumerate(vocabulary.pieces):
        if string in piece:
            heads[string].append(token_id)
        elif piece.endswith(starts):
            for start in filter(piece.endswith, starts):
                heads[start].append(token_id)
    tails = {start: vocabulary.encode(string[len(start) :]) if start != string else [] for start in heads}
    return [(np.array(heads[start], dtype=np.int32), tuple(tail[:_LONGEST_TAIL])) for start, tail in tails.items()]
