"""Applies the rules of a model's generation config to one job, as transformers' logits processors would."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from genq_engine.kernels.chain.edits import Edit
from genq_engine.sampling.bias import bias_edit
from genq_engine.sampling.generation_config import GenerationRules
from genq_engine.sampling.restrictions import Bits, bits_of
from genq_protocol import Sampling


class NGrams:
    """Which tokens would complete an n-gram that has been seen."""

    def __init__(self, size: int, token_ids: list[int]) -> None:
        self._size = size
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for end in range(size, len(token_ids) + 1):
            self.record(token_ids, end)

    def record(self, token_ids: list[int], end: int) -> None:
        """Record the n-gram that ends just before index `end`."""
        if end >= self._size:
            self._followers[tuple(token_ids[end - self._size : end - 1])].add(token_ids[end - 1])

    def completions(self, token_ids: list[int]) -> Iterable[int]:
        return self._followers.get(_last(token_ids, self._size - 1), ())


class JobRules:
    """The state depends only on the tokens, so pushing them again rebuilds it."""

    def __init__(self, rules: GenerationRules, asked: Sampling, prompt: Sequence[int], eos_ids: frozenset[int]) -> None:
        """`asked` is the request's own sampling, before `max_tokens` is cut down to fit this worker's context."""
        self.epsilon_cutoff = rules.epsilon_cutoff
        self.eta_cutoff = rules.eta_cutoff
        self._rules = rules
        self._eos_ids = eos_ids
        self._text = list(prompt)
        # The next three are lengths of the whole text, prompt included.
        self._min_length = _min_length(rules, asked, len(prompt))
        self._begin_length = len(prompt) + bool(len(prompt) == 1 and rules.forced_bos_token_id)
        self._last_length = None if asked.max_tokens is None else len(prompt) + asked.max_tokens - 1
        self._text_ngrams = self._ngrams(rules.no_repeat_ngram_size)
        self._prompt_ngrams = self._ngrams(rules.encoder_no_repeat_ngram_size)
        self._prompt_bonus = _prompt_bonus(rules.encoder_repetition_penalty, prompt)

    @property
    def forces_end(self) -> bool:
        """Whether the next token is made to be EOS because `max_tokens` allows no more."""
        return bool(self._rules.forced_eos_token_id) and len(self._text) == self._last_length

    def push(self, token_id: int) -> None:
        self._text.append(token_id)
        if self._text_ngrams:
            self._text_ngrams.record(self._text, len(self._text))

    def masks(self) -> Iterator[Bits]:
        """For each rule, the tokens that it allows next.

        Earlier masks win a conflict. In transformers the last rule wins, so this is the reverse of its order.
        """
        rules = self._rules
        length = len(self._text)
        if rules.unsuppressed is not None:
            yield rules.unsuppressed
        if rules.begin_suppress_tokens and length == self._begin_length:
            yield ~bits_of(rules.begin_suppress_tokens, rules.vocab_size)
        if self.forces_end:
            yield bits_of(rules.forced_eos_token_id, rules.vocab_size)
        if rules.forced_bos_token_id and length == 1:
            yield bits_of(rules.forced_bos_token_id, rules.vocab_size)
        for banned in self._bans():
            if banned:
                yield ~bits_of(banned, rules.vocab_size)

    def edits(self) -> tuple[Edit | None, Edit | None]:
        """The edits for `sequence_bias` and for `encoder_repetition_penalty`, in that order."""
        finite_biases = ((token_id, bias) for token_id, bias in self._biases() if bias != -math.inf)
        return bias_edit(finite_biases), self._prompt_bonus

    def _bans(self) -> Iterator[Iterable[int]]:
        if len(self._text) < self._min_length:
            yield self._eos_ids
        yield [token_id for token_id, bias in self._biases() if bias == -math.inf]
        for ngrams in filter(None, (self._prompt_ngrams, self._text_ngrams)):
            yield ngrams.completions(self._text)

    def _biases(self) -> Iterator[tuple[int, float]]:
        """Each token that would complete a listed sequence, with that sequence's bias."""
        for length, by_prefix in self._rules.biases.items():
            yield from by_prefix.get(_last(self._text, length), {}).items()

    def _ngrams(self, size: int) -> NGrams | None:
        return NGrams(size, self._text) if size > 0 else None


def _last(token_ids: list[int], count: int) -> tuple[int, ...]:
    return tuple(token_ids[-count:]) if count else ()


def _min_length(rules: GenerationRules, asked: Sampling, prompt_length: int) -> int:
    if asked.min_tokens:  # The job's own minimum replaces the model's.
        return 0
    return rules.min_length if rules.min_new_tokens is None else prompt_length + rules.min_new_tokens


def _prompt_bonus(penalty: float, prompt: Sequence[int]) -> Edit | None:
    """For a decoder, the "encoder's" tokens are the prompt's, and a penalty above 1 favours them."""
    if penalty == 1:
        return None
    token_ids = np.unique(prompt)
    return Edit(token_ids, np.zeros(len(token_ids)), 1 / penalty)
