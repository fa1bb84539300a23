"""Follows one job through its grammars, leaving the reasoning that comes first free."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from llguidance import LLMatcher

from genq_engine.constraints.deep_stack import on_deep_stack
from genq_engine.constraints.grammars import LIMITS, answer_grammar
from genq_engine.constraints.lark_writer import LarkWriter
from genq_engine.constraints.schemas.leniency import leniency_hint
from genq_engine.constraints.tool_calls.grammars import chosen_call_grammar, only_calls_grammar, shape_of
from genq_engine.constraints.tool_calls.trigger import CallTrigger
from genq_engine.frontend.outputs import ReplyReader
from genq_engine.frontend.replies.reply import Reply
from genq_engine.frontend.text.token_text import TokenRole
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.interface import Piece, Text
from genq_engine.sampling.restrictions import Bits, bits_of
from genq_protocol import JobFailed, Request
from genq_protocol.tools import is_strict, tool_name

_CALLS, _CHOSEN_CALL = "tools", "the strict tools"
_OPENER, _GAP = "the opening of a thought", "the text after a thought"
_LONGEST_REASON = 500


class Constraint:
    """Its state depends only on the tokens taken, so replaying them rebuilds it.

    What the model may write next is one of a few *branches*: the answer, tool calls, the opening of a thought, or the
    gap after one. Each has a grammar, and they are followed side by side until the text rules one out.
    With no branch, the model writes freely. If it then begins a call and a tool is strict, that call is the one branch.
    """

    def __init__(
        self, request: Request, reader: ReplyReader | None, vocabulary: Vocabulary, eos_ids: frozenset[int]
    ) -> None:
        """Compiling can take a second or two, so it belongs on another thread. Raises `JobFailed`."""
        self._reader = reader
        self._reply = reply = reader.reply if reader else None
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.for_grammars
        self._all_but_eos = ~bits_of(eos_ids, self._tokenizer.vocab_size)
        self._answer = request.sampling.constraint or ""
        self._is_required = bool(self._answer) or request.must_call  # If not, only strict tools are constrained.
        # Where the answer has a marker of its own, all that comes before it is free, calls included.
        self._waits_for_opener = bool(reply and reply.format.answer_has_opener and not request.must_call)
        self._compiled: dict[str, LLMatcher] = {}  # Each branch's matcher at its start, to copy from.
        self._branches: dict[str, LLMatcher] = {}  # Empty while the model writes freely.
        self._trigger: CallTrigger | None = None
        self._last_call_at: int | None = None
        self._spellings = _marker_spellings(reply, vocabulary, eos_ids) if reply and request.callable_tools else {}
        if self._answer:
            self._compile(self._answer, lambda: answer_grammar(request.sampling, self._tokenizer))
        starts_free = self._waits_for_opener or not self._is_required
        if reply and starts_free:
            self._compile_strict_calls(request, reply)
        elif reply:
            self._compile_calls_and_thought(request, reply)
        if not (starts_free or (reply and reply.is_thinking)):
            self._begin(_OPENER)

    @property
    def is_complete(self) -> bool:
        return bool(self._branches) and all(matcher.is_stopped() for matcher in self._branches.values())

    def allowed(self) -> Bits | None:
        """The tokens that may come next. None allows every token."""
        if not self._branches:
            has_call = self._reply and (self._reply.is_calling or self._reply.has_called)
            return self._all_but_eos if self._is_required and not has_call else None
        masks = [self._mask(branch, matcher) for branch, matcher in self._branches.items()]
        _check(self._branches)
        return reduce(np.bitwise_or, masks)

    def is_met_by(self, answer: str) -> bool:
        """Whether a reply with this answer and no tool call satisfies the constraint."""
        if not self._answer:
            return not self._is_required
        matcher = self._compiled[self._answer].deep_copy()
        return matcher.consume_tokens(self._vocabulary.encode(answer.encode())) and matcher.is_accepting()

    def take(self, token_id: int) -> TokenRole:
        """Move on by one token, and return what is known about its text."""
        role = self._advance([token_id])
        if self._reader:
            reply = self._reader.reply
            released = reply.push(self._reader.detokenizer.push(token_id), role)
            if _CHOSEN_CALL in self._branches and self._has_call_ended(reply):
                self._branches = {}
            if not self._branches:
                self._begin_if_due(reply, released)
        return role

    def _compile_strict_calls(self, request: Request, reply: Reply) -> None:
        if any(map(is_strict, request.callable_tools)):
            self._compile(_CHOSEN_CALL, lambda: chosen_call_grammar(request, reply.format, self._tokenizer))
            self._trigger = CallTrigger(reply.format, shape_of(reply.format), map(tool_name, request.callable_tools))

    def _compile_calls_and_thought(self, request: Request, reply: Reply) -> None:
        if request.callable_tools:
            self._compile(_CALLS, lambda: only_calls_grammar(request, reply.format, self._tokenizer))
        may_think = reply.format.thought and (reply.is_thinking or request.wants_thought is not False)
        if may_think and (reply.is_thinking or not reply.has_thought):
            if (opener := reply.format.thought_opener) is None:
                raise JobFailed("unsupported", "This model cannot think before a constrained answer. Set think=False.")
            self._compile(_OPENER, lambda: self._literal_grammar(opener))
            self._compile(_GAP, lambda: self._literal_grammar(reply.format.after_thought))

    def _literal_grammar(self, text: str) -> str:
        writer = LarkWriter(self._tokenizer)
        return writer.grammar(writer.literal(text))

    def _compile(self, branch: str, write: Callable[[], str]) -> None:
        try:
            self._compiled[branch] = on_deep_stack(
                lambda: LLMatcher(self._tokenizer, write(), log_level=0, limits=LIMITS)
            )
        except (ValueError, RecursionError) as error:
            raise _failure(branch, str(error)) from error
        except (TypeError, AttributeError) as error:
            raise _failure(branch, f"a keyword of the schema has a value of the wrong type ({error})") from error
        _check(self._compiled)

    def _mask(self, branch: str, matcher: LLMatcher) -> Bits:
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8).copy()
        if branch in (_CALLS, _CHOSEN_CALL):
            for token_id, spelling in self._spellings.items():
                if matcher.validate_tokens(spelling) == len(spelling):
                    mask[token_id // 8] |= 1 << token_id % 8
        return mask

    def _advance(self, token_ids: list[int]) -> TokenRole:
        if not self._branches:
            return "marked"
        fitting = {
            branch: matcher for branch, matcher in self._branches.items() if self._consume(branch, matcher, token_ids)
        }
        _check(fitting or self._branches)
        ended = {branch for branch, matcher in fitting.items() if branch != self._answer and matcher.is_accepting()}
        self._branches = {branch: fitting[branch] for branch in ended} or fitting
        role: TokenRole = "call" if self._branches.keys() & {_CALLS, _CHOSEN_CALL} else "marked"
        if self._answer in self._branches:
            role = "undecided" if len(self._branches) > 1 else "answer"
        if _OPENER in ended:
            self._branches = {}
        elif _GAP in ended:
            self._begin(None)
        return role

    def _consume(self, branch: str, matcher: LLMatcher, token_ids: list[int]) -> bool:
        """A marker's token inside one of a call's strings counts as the text that it spells."""
        if branch not in (_CALLS, _CHOSEN_CALL):
            return matcher.consume_tokens(token_ids)
        for token_id in token_ids:
            is_quoted = token_id in self._spellings and not matcher.validate_tokens([token_id])
            if not matcher.consume_tokens(self._spellings[token_id] if is_quoted else [token_id]):
                return False
        return True

    def _has_call_ended(self, reply: Reply) -> bool:
        """A call that nothing can follow keeps its grammar, and the job ends with it."""
        matcher, shape = self._branches[_CHOSEN_CALL], shape_of(reply.format)
        if reply.is_calling:
            return matcher.is_stopped() and shape.repeats and not shape.joiner
        return matcher.is_accepting()

    def _begin_if_due(self, reply: Reply, released: list[Piece]) -> None:
        """Start a grammar if the free text has ended. The token that ended it may also have begun the answer."""
        has_thought = reply.has_thought and not reply.is_thinking
        if self._is_required and (reply.is_in_answer if self._waits_for_opener else has_thought):
            begun = "".join(piece.text for piece in released if isinstance(piece, Text) and piece.kind == "content")
            self._begin(None if begun else _GAP)
            if begun:
                self._advance(self._tokenizer.tokenize_str(begun))
        elif self._trigger:
            self._follow_chosen_call(reply, self._trigger)

    def _follow_chosen_call(self, reply: Reply, trigger: CallTrigger) -> None:
        """A call that has already strayed from the grammar stays free. If its tool is strict, it will fail."""
        call = reply.call_so_far
        if not call or call.start == self._last_call_at or (text := trigger.text_for_grammar(call)) is None:
            return
        matcher = self._compiled[_CHOSEN_CALL].deep_copy()
        if self._consume(_CHOSEN_CALL, matcher, self._tokenizer.tokenize_str(text, parse_special=True)):
            self._branches = {_CHOSEN_CALL: matcher}
        if reply.is_calling:
            self._last_call_at = call.start

    def _begin(self, lead_in: str | None) -> None:
        branches = self._answer, _CALLS, lead_in
        self._branches = {
            branch: matcher.deep_copy() for branch, matcher in self._compiled.items() if branch in branches
        }


def _marker_spellings(reply: Reply, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> dict[int, list[int]]:
    """For each marker that a grammar takes for a special token, the ordinary tokens that spell it."""
    tokenizer, spellings = vocabulary.for_grammars, {}
    for tag in reply.format.tags:
        token_id, *more = tokenizer.tokenize_str(tag, parse_special=True)
        if not more and tokenizer.is_special_token(token_id) and token_id not in eos_ids:
            spellings[token_id] = vocabulary.encode(tag.encode())
    return spellings


def _check(matchers: dict[str, LLMatcher]) -> None:
    for branch, matcher in matchers.items():
        if matcher.is_error():
            raise _failure(branch, matcher.get_error())


def _failure(branch: str, reason: str) -> JobFailed:
    hint = "" if branch in ("regex", "grammar") else leniency_hint(reason)
    return JobFailed("invalid_constraint", f"Cannot follow {branch}: {reason.strip()[:_LONGEST_REASON]}{hint}")
