"""DRY's sequence breakers: from the strings that a job gives, to the runs of tokens that spell them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from genq_engine.text.vocabulary import Vocabulary

_LONGEST_STRING = 40  # Bytes
_LONGEST_TAIL = 20  # Tokens

Breaker = tuple[int, ...]


class Breakers:
    def __init__(self, breakers: Iterable[Breaker], vocab_size: int) -> None:
        self._all = frozenset(breakers)
        self._lengths = sorted(set(map(len, self._all)), reverse=True)
        self.longest = max(self._lengths, default=0)
        self.is_whole = np.zeros(vocab_size, dtype=bool)  # By token id: it is a breaker all by itself.
        self.is_whole[[breaker[0] for breaker in self._all if len(breaker) == 1]] = True

    def last_in(self, token_ids: Sequence[int], first: int) -> range | None:
        """The breaker that starts last, at `first` or later. Of several that start there, the longest."""
        for start in range(len(token_ids) - 1, max(first, 0) - 1, -1):
            for length in self._lengths:
                if start + length <= len(token_ids) and tuple(token_ids[start : start + length]) in self._all:
                    return range(start, start + length)
        return None


@lru_cache(maxsize=32)
def breakers_for(strings: tuple[str, ...], vocabulary: Vocabulary) -> Breakers:
    found = (_spellings(string.encode()[:_LONGEST_STRING], vocabulary) for string in strings)
    return Breakers(frozenset().union(*found), vocabulary.size)


@lru_cache(maxsize=256)
def _spellings(string: bytes, vocabulary: Vocabulary) -> frozenset[Breaker]:
    return frozenset(_scan(string, vocabulary))


def _scan(string: bytes, vocabulary: Vocabulary) -> Iterator[Breaker]:
    tails = {string[:cut]: vocabulary.encode(string[cut:])[:_LONGEST_TAIL] for cut in range(1, len(string))}
    heads = tuple(tails)
    for token_id, piece in enumerate(vocabulary.pieces):
        if string in piece:
            yield (token_id,)
        elif piece.endswith(heads):
            yield from ((token_id, *tail) for head, tail in tails.items() if piece.endswith(head))
