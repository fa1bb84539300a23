"""Follows one job through its grammar, leaving the reasoning that comes first free."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from genq_engine.chat.reply import Reply
from genq_engine.constraints.grammars import answer_grammar, calls_grammar
from genq_engine.sampling.restrictions import Bits, bits_of
from genq_engine.text.pieces import Piece, Text
from genq_engine.text.vocabulary import Vocabulary
from genq_protocol import JobFailed, Request

_AFTER_THOUGHT = "\n\n"
_LONGEST_REASON = 500
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """Its state depends only on the tokens pushed, so replaying them rebuilds it.

    Before the grammar begins, the model may take a *detour*: a fixed run of tokens, which is the marker that opens
    a thought or the blank line after one. While it thinks, it may write anything but the end of the text.
    """

    def __init__(self, request: Request, reply: Reply | None, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        """Compiling can take a second, and does not hold the GIL. Raises `JobFailed`."""
        self._reply = reply
        self._tokenizer = vocabulary.for_grammars
        self._vocab_size = self._tokenizer.vocab_size
        # Where the answer has a marker of its own, all that comes before it is free, calls included.
        self._waits_for_opener = bool(reply and reply.format.answer_has_opener and not request.must_call)
        # An answer and calls are followed side by side, by the field's name, until the text rules one out.
        self._matchers: dict[str, LLMatcher] = {}
        if field := request.sampling.constraint:
            self._compile(field, lambda: answer_grammar(request.sampling))
        if reply and request.callable_tools and not self._waits_for_opener:
            self._compile("tools", lambda: calls_grammar(request, reply.format.call_shape, self._tokenizer))
        self._while_free = ~bits_of(eos_ids, self._vocab_size)
        self._is_free = bool(reply and (not reply.is_in_answer if self._waits_for_opener else reply.is_thinking))
        self._detour = self._thought_opener(request.think)
        self._on_detour = False

    @property
    def is_complete(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers.values())

    def allowed(self) -> Bits:
        if self._is_free:
            return self._while_free
        choices = [bits_of(self._detour[:1], self._vocab_size)] if self._detour else []
        if not self._on_detour:
            choices += [np.frombuffer(each.compute_bitmask(), dtype=np.uint8) for each in self._matchers.values()]
            self._check()
        return reduce(np.bitwise_or, choices)

    def push(self, token_id: int, released: list[Piece]) -> None:
        """Call it after the reply has seen the token, with the pieces that the token released."""
        reply = self._reply
        if reply and self._is_free:
            if reply.is_in_answer if self._waits_for_opener else reply.has_thought and not reply.is_thinking:
                self._begin_answer(released)
        elif reply and self._detour[:1] == [token_id]:
            self._detour = self._detour[1:]
            self._on_detour = bool(self._detour)
            self._is_free = not self._detour and (reply.is_thinking or not reply.has_thought)
        else:
            self._detour = []
            self._consume([token_id])

    def _compile(self, field: str, write: Callable[[], str]) -> None:
        try:
            self._matchers[field] = LLMatcher(self._tokenizer, write(), log_level=0, limits=_LIMITS)
        except (ValueError, RecursionError) as error:
            raise _failure(field, str(error)) from error
        self._check()

    def _thought_opener(self, think: bool | None) -> list[int]:
        reply = self._reply
        if not reply or not reply.format.thinks or reply.has_thought or self._is_free or think is False:
            return []
        if reply.format.thought_opener is None:
            raise JobFailed("unsupported", "This model cannot think before a constrained answer. Set think=False.")
        return self._tokenizer.tokenize_str(reply.format.thought_opener, parse_special=True)

    def _begin_answer(self, released: list[Piece]) -> None:
        """The token that ends a marker may also hold the first of the answer."""
        self._is_free = False
        if begun := "".join(piece.text for piece in released if isinstance(piece, Text) and piece.kind == "content"):
            self._consume(self._tokenizer.tokenize_str(begun))
        elif not self._waits_for_opener:
            self._detour = self._tokenizer.tokenize_str(_AFTER_THOUGHT)

    def _consume(self, token_ids: list[int]) -> None:
        fitting = {field: matcher for field, matcher in self._matchers.items() if matcher.consume_tokens(token_ids)}
        self._matchers = fitting or self._matchers
        self._check()

    def _check(self) -> None:
        for field, matcher in self._matchers.items():
            if matcher.is_error():
                raise _failure(field, matcher.get_error())


def _failure(field: str, reason: str) -> JobFailed:
    return JobFailed("invalid_constraint", f"Cannot follow {field}: {reason.strip()[:_LONGEST_REASON]}")
