"""Builds what reads a job's tokens as they are drawn: its text, its reply parser and its constraint."""

from genq_engine.constraints.constraint import Constraint, Reader
from genq_engine.frontend.prompting import Prompted
from genq_engine.frontend.replies.reply import Reply
from genq_engine.frontend.replies.response_templates import TAG
from genq_engine.frontend.text.detokenizer import Detokenizer, special_tokens
from genq_engine.frontend.text.marker_stops import MarkerStops
from genq_engine.frontend.text.output import OutputProcessor
from genq_engine.frontend.text.stop_strings import StopStrings
from genq_engine.frontend.text.unknown_thought import UnknownThought
from genq_engine.models.checkpoint import Checkpoint
from genq_protocol import JobFailed, Request, Sampling


class Replier:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._format = checkpoint.reply_format
        self._special = special_tokens(checkpoint.tokenizer.backend_tokenizer)
        markers = self._format.markers_among(self._special)
        self._hidden_in_reply = {token_id: text for token_id, text in self._special.items() if token_id not in markers}

    def prepare(
        self, request: Request, prompt: Prompted, sampling: Sampling
    ) -> tuple[OutputProcessor, Constraint | None]:
        output = self._output(request, prompt, sampling)
        return output, self._constraint(request, prompt) if request.needs_grammar else None

    def _output(self, request: Request, prompt: Prompted, sampling: Sampling) -> OutputProcessor:
        reply = self._reply(request, prompt.chat_text)
        hidden = self._hidden_in_reply if reply else self._special
        marker_stops = [stop for stop in sampling.stop if self._has_marker(stop, is_parsed=reply is not None)]
        answer_stops = [stop for stop in sampling.stop if stop not in marker_stops]
        unknown = None if prompt.chat_text is None or (reply and reply.is_thinking) else self._format.unknown_markers
        return OutputProcessor(
            self._detokenizer(request, prompt, hidden),
            hidden,
            MarkerStops(marker_stops) if marker_stops else None,
            UnknownThought(unknown, self._format.end_texts) if unknown else None,
            reply,
            StopStrings(answer_stops),
        )

    def _constraint(self, request: Request, prompt: Prompted) -> Constraint:
        reply = self._reply(request, prompt.chat_text)
        reader = Reader(self._detokenizer(request, prompt, self._hidden_in_reply), reply) if reply else None
        return Constraint(request, reader, self._checkpoint.vocabulary, self._checkpoint.eos_ids)

    def _reply(self, request: Request, chat_text: str | None) -> Reply | None:
        if chat_text is None or not (self._format.has_markers or request.offered_tools):
            return None
        reply = Reply(self._format, chat_text, request.callable_tools, bool(request.sampling.constraint))
        if reply.is_thinking:
            _check_thinking_is_allowed(request)
        return reply

    def _detokenizer(self, request: Request, prompt: Prompted, hidden: dict[int, str]) -> Detokenizer:
        # A chat's answer is a text of its own, so it loses a leading space, unless a grammar has counted that space.
        starts_afresh = request.messages is not None and not request.sampling.constraint
        continues = () if starts_afresh else prompt.sequence.token_ids
        return Detokenizer(self._checkpoint.tokenizer.backend_tokenizer, hidden, continues)

    def _has_marker(self, stop: str, is_parsed: bool) -> bool:
        """Whether a stop string has a part that would be dropped before it reached the answer."""
        if any(text in stop for text in self._special.values()):
            return True
        return is_parsed and any(map(self._format.is_marker, TAG.findall(stop)))


def _check_thinking_is_allowed(request: Request) -> None:
    """A minimal effort turns thinking off where it can, but does not forbid it."""
    field, wants_thought = request.thinking_switch or (None, True)
    is_minimal = field == "reasoning_effort" and request.reasoning_effort == "minimal"
    if not wants_thought and not is_minimal:
        raise JobFailed("unsupported", f"This model's chat template cannot turn thinking off. Leave out {field}.")
