"""Turns a chat into token ids. Only the template writes control tokens: what the caller wrote stays text."""

from collections import Counter
from datetime import datetime
from functools import cached_property

from genq_engine.frontend.chat.control_tokens import ControlTokens
from genq_engine.frontend.chat.escaping import Escaper
from genq_engine.frontend.chat.fitting import ChatFitter
from genq_engine.frontend.chat.template import Chat
from genq_engine.frontend.metadata import ModelMetadata
from genq_engine.frontend.text.encoder import PromptEncoder
from genq_engine.frontend.text.literal import LiteralTokenizer
from genq_protocol import JobFailed


class ChatEncoder:
    """Encodes chats with one of a model's templates. Any thread may call it."""

    def __init__(self, model: ModelMetadata, source: str, encoder: PromptEncoder) -> None:
        self._tokenizer = model.tokenizer
        self._encoder = encoder
        self._fitter = ChatFitter(model.template, source, model.reply_format)
        self._control = ControlTokens(model, source)
        self._control_ids = frozenset(self._control.ids.values()) - {self._tokenizer.unk_token_id}

    def encode(self, chat: Chat, now: datetime) -> tuple[str, list[int]]:
        """Returns the text that the template wrote, and its token ids."""
        rewrites = self._fitter.rewrites_for(chat)
        escaper = Escaper(chat, self._control)
        segments = None  # Alternates between text and the template's own markers.
        if escaper.is_needed:
            try:
                segments = escaper.split(self._fitter.render(escaper.escaped(), rewrites, now))
            except JobFailed as failure:
                raise JobFailed(failure.code, escaper.restore(failure.message)) from None
        if segments is None or not escaper.found_marker:
            # Escapes could change what a template writes, if it counts characters for example. So a chat that seems
            # to have no marker of its own is rendered as it is.
            text = self._fitter.render(chat, rewrites, now)
            token_ids = self._encoder.encode_chat(text)
            segments = segments or self._control.pattern.split(text)
            if self._has_only(segments[1::2], text, token_ids):
                return text, token_ids
        return "".join(segments), self._encoder.encode_segments(segments, self._literal_tokenizer)

    def _has_only(self, markers: list[str], text: str, token_ids: list[int]) -> bool:
        """Whether the template's `markers` are the only control tokens.

        The ids are checked as well as the text, because a normaliser can turn other characters into a marker.
        """
        in_ids = Counter(filter(self._control_ids.__contains__, token_ids))
        expected = Counter(self._control.ids[marker] for marker in markers)
        return in_ids <= expected and self._control.pattern.findall(text) == markers

    @cached_property
    def _literal_tokenizer(self) -> LiteralTokenizer:
        return LiteralTokenizer(self._tokenizer.backend_tokenizer, self._control.ids, self._tokenizer.unk_token_id)
