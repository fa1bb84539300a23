"""Builds the objects that turn one job's token ids into text, reasoning and tool calls."""

from typing import NamedTuple

from genq_engine.frontend.inputs import Prompt
from genq_engine.frontend.metadata import ModelMetadata
from genq_engine.frontend.replies.reply import Reply
from genq_engine.frontend.replies.response_templates import TAG
from genq_engine.frontend.text.detokenizer import Detokenizer, special_tokens
from genq_engine.frontend.text.marker_stops import MarkerStops
from genq_engine.frontend.text.output import OutputProcessor
from genq_engine.frontend.text.stop_strings import StopStrings
from genq_engine.frontend.text.unknown_thought import UnknownThought
from genq_protocol import JobFailed, Request, Sampling


class ReplyReader(NamedTuple):
    """A constraint parses the reply for itself, because the job's output may be holding text back for a stop string."""

    detokenizer: Detokenizer
    reply: Reply


class OutputFactory:
    """For one model. Any thread may call it."""

    def __init__(self, model: ModelMetadata) -> None:
        self._model = model
        self._format = model.reply_format
        self._special = special_tokens(model.tokenizer.backend_tokenizer)
        markers = self._format.markers_among(self._special)
        self._hidden_in_reply = {token_id: text for token_id, text in self._special.items() if token_id not in markers}

    def output_processor(self, request: Request, prompt: Prompt, sampling: Sampling) -> OutputProcessor:
        """`sampling` is the request's, with the model's defaults filled in."""
        reply = self._reply(request, prompt.chat_text)
        hidden = self._hidden_in_reply if reply else self._special
        marker_stops = [stop for stop in sampling.stop if self._has_marker(stop, is_parsed=reply is not None)]
        answer_stops = [stop for stop in sampling.stop if stop not in marker_stops]
        return OutputProcessor(
            self._detokenizer(request, prompt, hidden),
            hidden,
            MarkerStops(marker_stops) if marker_stops else None,
            self._unknown_thought(prompt, reply),
            reply,
            StopStrings(answer_stops),
        )

    def reply_reader(self, request: Request, prompt: Prompt) -> ReplyReader | None:
        """None if the reply needs no parsing."""
        reply = self._reply(request, prompt.chat_text)
        if not reply:
            return None
        return ReplyReader(self._detokenizer(request, prompt, self._hidden_in_reply), reply)

    def _unknown_thought(self, prompt: Prompt, reply: Reply | None) -> UnknownThought | None:
        is_chat = prompt.chat_text is not None
        starts_in_known_thought = reply and reply.is_thinking
        if not self._format.unknown_markers or not is_chat or starts_in_known_thought:
            return None
        return UnknownThought(self._format.unknown_markers, self._format.end_texts)

    def _reply(self, request: Request, chat_text: str | None) -> Reply | None:
        if chat_text is None or not (self._format.has_markers or request.offered_tools):
            return None
        reply = Reply(self._format, chat_text, request.callable_tools, bool(request.sampling.constraint))
        if reply.is_thinking:
            _check_thinking_is_allowed(request)
        return reply

    def _detokenizer(self, request: Request, prompt: Prompt, hidden: dict[int, str]) -> Detokenizer:
        # A chat's answer starts a new text, so its leading space is dropped. A constraint may require that space.
        starts_afresh = request.messages is not None and not request.sampling.constraint
        continues = () if starts_afresh else prompt.token_ids
        return Detokenizer(self._model.tokenizer.backend_tokenizer, hidden, continues)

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
