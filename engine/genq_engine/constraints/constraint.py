"""Follows one job through its grammar, leaving the reasoning that comes first free."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from genq_engine.chat.reply import Reply
from genq_engine.constraints.grammars import answer_grammar, calls_grammar, literal_grammar
from genq_engine.sampling.restrictions import Bits, bits_of
from genq_engine.text.pieces import Piece, Text
from genq_engine.text.vocabulary import Vocabulary
from genq_protocol import JobFailed, Request

_CALLS, _OPENER, _GAP = "tools", "the opening of a thought", "the blank line after a thought"
_LONGEST_REASON = 500
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """Its state depends only on the tokens taken, so replaying them rebuilds it.

    What the model may write next is one of a few *ways*: the answer, tool calls, the opening of a thought, or the
    blank line after one. Each has a grammar, and they are followed side by side until the text rules one out.
    While the model thinks, it may write anything but the end of the text.
    """

    def __init__(self, request: Request, reply: Reply | None, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        """Compiling can take a second, and does not hold the GIL. Raises `JobFailed`."""
        self._reply = reply
        self._tokenizer = tokenizer = vocabulary.for_grammars
        self._while_free = ~bits_of(eos_ids, tokenizer.vocab_size)
        # Where the answer has a marker of its own, all that comes before it is free, calls included.
        self._waits_for_opener = bool(reply and reply.format.answer_has_opener and not request.must_call)
        self._answer = request.sampling.constraint or ""
        self._unbegun: dict[str, LLMatcher] = {}
        self._ways: dict[str, LLMatcher] = {}  # Empty while it is free.
        if self._answer:
            self._compile(self._answer, lambda: answer_grammar(request.sampling))
        if reply and request.callable_tools and not self._waits_for_opener:
            self._compile(_CALLS, lambda: calls_grammar(request, reply.format.call_shape, tokenizer))
        if reply and self._waits_for_opener:
            return
        if (
            reply
            and reply.format.thought
            and request.think is not False
            and (reply.is_thinking or not reply.has_thought)
        ):
            if (opener := reply.format.thought_opener) is None:
                raise JobFailed("unsupported", "This model cannot think before a constrained answer. Set think=False.")
            self._compile(_OPENER, lambda: literal_grammar(opener, tokenizer))
            self._compile(_GAP, lambda: literal_grammar("\n\n", tokenizer))
        if not (reply and reply.is_thinking):
            self._begin(_OPENER)

    @property
    def is_complete(self) -> bool:
        return bool(self._ways) and all(matcher.is_stopped() for matcher in self._ways.values())

    def allowed(self) -> Bits | None:
        """None allows every token."""
        if not self._ways:  # A call that is as free as a thought may end with EOS.
            return None if self._reply and self._reply.is_calling else self._while_free
        masks = [np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8) for matcher in self._ways.values()]
        _check(self._ways)
        return reduce(np.bitwise_or, masks)

    def take(self, *token_ids: int) -> None:
        """Call it before the reply sees the token."""
        fitting = {way: matcher for way, matcher in self._ways.items() if matcher.consume_tokens(list(token_ids))}
        _check(fitting or self._ways)
        ended = {way for way, matcher in fitting.items() if way != self._answer and matcher.is_accepting()}
        self._ways = {way: fitting[way] for way in ended} or fitting
        if self._reply and self._ways:
            has_rivals = len(self._ways) > 1
            self._reply.next_text = (
                "marked" if self._answer not in self._ways else "undecided" if has_rivals else "answer"
            )
        if _OPENER in ended:
            self._ways = {}
        elif _GAP in ended:
            self._begin(None)

    def note(self, released: list[Piece]) -> None:
        """Call it after, with what the token released. One that ends a marker may also begin the answer."""
        reply = self._reply
        if self._ways or not reply:
            return
        if reply.is_in_answer if self._waits_for_opener else reply.has_thought and not reply.is_thinking:
            begun = "".join(piece.text for piece in released if isinstance(piece, Text) and piece.kind == "content")
            self._begin(None if begun else _GAP)
            if begun:
                self.take(*self._tokenizer.tokenize_str(begun))

    def _compile(self, way: str, write: Callable[[], str]) -> None:
        try:
            self._unbegun[way] = LLMatcher(self._tokenizer, write(), log_level=0, limits=_LIMITS)
        except (ValueError, RecursionError) as error:
            raise _failure(way, str(error)) from error
        _check(self._unbegun)

    def _begin(self, lead_in: str | None) -> None:
        ways = self._answer, _CALLS, lead_in
        self._ways = {way: matcher.deep_copy() for way, matcher in self._unbegun.items() if way in ways}


def _check(matchers: dict[str, LLMatcher]) -> None:
    for way, matcher in matchers.items():
        if matcher.is_error():
            raise _failure(way, matcher.get_error())


def _failure(way: str, reason: str) -> JobFailed:
    if reason.startswith(("Unknown format", "Unimplemented keys")):
        reason += '. To leave that unenforced, add "x-guidance": {"lenient": true} to the schema.'
    return JobFailed("invalid_constraint", f"Cannot follow {way}: {reason.strip()[:_LONGEST_REASON]}")
