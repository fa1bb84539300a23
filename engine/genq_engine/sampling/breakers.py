"""DRY's sequence breakers: finds the token sequences that spell a job's breaker strings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from genq_engine.frontend.text.vocabulary import Vocabulary

_LONGEST_STRING = 40  # Bytes
_LONGEST_TAIL = 20  # Tokens

# A spelling is (heads, tail): any one of the head tokens, followed by exactly the tail. Thousands of tokens can begin
# the same string, so they share one tail.
Spelling = tuple[Sequence[int] | np.ndarray, tuple[int, ...]]


class Breakers:
    def __init__(self, spellings: Iterable[Spelling], vocab_size: int) -> None:
        self.is_whole = np.zeros(vocab_size, dtype=bool)  # For each token id, whether that token alone is a breaker.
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
        """The range of the last breaker that starts at index `first` or later. On a tie, the longest one wins."""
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
    prefixes = tuple(string[:cut] for cut in range(1, len(string)))
    heads: dict[bytes, list[int]] = defaultdict(list)  # Grouped by the prefix of the string that they hold.
    for token_id, piece in enumerate(vocabulary.pieces):
        if string in piece:
            heads[string].append(token_id)
        elif piece.endswith(prefixes):
            for prefix in filter(piece.endswith, prefixes):
                heads[prefix].append(token_id)
    tails = {prefix: vocabulary.encode(string[len(prefix) :]) if prefix != string else [] for prefix in heads}
    return [(np.array(heads[prefix], dtype=np.int32), tuple(tail[:_LONGEST_TAIL])) for prefix, tail in tails.items()]
