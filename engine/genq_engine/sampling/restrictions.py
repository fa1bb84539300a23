"""Which tokens a job may write next, as one bit for each token of the vocabulary."""

from collections.abc import Iterable, Sequence

import numpy as np

from genq_protocol import JobFailed, Sampling

Bits = np.ndarray  # uint8, low bit first, in whole 32-bit words as llguidance writes them.


def bits_of(token_ids: Iterable[int], vocab_size: int) -> Bits:
    flags = np.zeros(-(-vocab_size // 32) * 32, dtype=bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little")


class Restrictions:
    """`allowed_token_ids`, the bans in `logit_bias` and `min_tokens`, joined with what a grammar allows."""

    def __init__(self, sampling: Sampling, stop_ids: Iterable[int], vocab_size: int) -> None:
        banned = [token_id for token_id, bias in sampling.logit_bias if bias is False]
        self._always = bool(banned or sampling.allowed_token_ids)
        self._min_tokens = sampling.min_tokens
        self._not_stops = ~bits_of(stop_ids, vocab_size)
        self._allowed = ~bits_of(banned, vocab_size) & ~bits_of(range(vocab_size, 8 * len(self._not_stops)), vocab_size)
        if sampling.allowed_token_ids:
            self._allowed &= bits_of(sampling.allowed_token_ids, vocab_size)

    def allowed(self, position: int, by_grammar: Bits | None, by_model: Sequence[Bits] = ()) -> Bits | None:
        """None allows every token. Raises `JobFailed` if there is none.

        The masks `by_model` are applied in order. One that would leave no token is skipped, so what a job demands
        outranks its model's generation config.
        """
        too_soon = position < self._min_tokens
        if not (self._always or too_soon or by_model) and by_grammar is None:
            return None
        bits: Bits = self._allowed if by_grammar is None else self._allowed & by_grammar[: len(self._allowed)]
        if too_soon:
            going_on = bits & self._not_stops
            # A grammar that has nothing more to write ends the job, however early.
            bits = going_on if by_grammar is None or going_on.any() else bits
        if not bits.any():
            raise JobFailed(
                "no_token_allowed",
                f"No token may be written at position {position} of the output: between them, allowed_token_ids, "
                "the bans in logit_bias, min_tokens and the constraint rule out every one.",
            )
        for mask in by_model:
            if (narrowed := bits & mask).any():
                bits = narrowed
        return bits
