"""A job's output, from tokens to the pieces that readers see."""

from collections.abc import Mapping

from genq_engine.frontend.replies.reply import Reply
from genq_engine.frontend.text.detokenizer import Detokenizer
from genq_engine.frontend.text.marker_stops import MarkerStops
from genq_engine.frontend.text.stop_strings import StopStrings
from genq_engine.frontend.text.token_text import TokenRole, TokenText
from genq_engine.frontend.text.unknown_thought import UnknownThought
from genq_engine.interface import Piece, Text
from genq_protocol import ToolCall


class OutputProcessor:
    """Each token's text goes through four stages: `MarkerStops`, `UnknownThought`, `Reply` and `StopStrings`.

    Its state depends only on the tokens pushed, so replaying them rebuilds it.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        hidden: Mapping[int, str],
        marker_stops: MarkerStops | None,
        unknown_thought: UnknownThought | None,
        reply: Reply | None,
        answer_stops: StopStrings,
    ) -> None:
        """`hidden` has the special tokens that `detokenizer` skips. With no `reply`, all of the text is the answer."""
        self.has_called = False
        self._detokenizer = detokenizer
        self._hidden = hidden
        self._marker_stops = marker_stops
        self._unknown_thought = unknown_thought
        self._reply = reply
        self._answer_stops = answer_stops
        self._last = TokenText("", is_hidden=False, may_stop=True, role="marked")
        self._stop_token = ""

    @property
    def stopped(self) -> bool:
        return self._answer_stops.matched or bool(self._marker_stops and self._marker_stops.match)

    def push(self, token_id: int, may_stop: bool, role: TokenRole) -> list[Piece]:
        """Take a token, and return the pieces that it releases. With no constraint, `role` is "marked"."""
        hidden_text = self._hidden.get(token_id)
        text = hidden_text or self._detokenizer.push(token_id)
        self._last = TokenText(text, hidden_text is not None, may_stop, role)
        return self._sort_all(self._up_to_marker_stop(self._last))

    def end_at(self, token_id: int) -> None:
        """Note the token that ends the job. Its text is left out, but it may complete a stop string."""
        self._stop_token = self._detokenizer.text_of(token_id)

    def finish(self, is_whole: bool) -> list[Piece]:
        """Release what was held back. Call it once. `is_whole` says that the model chose to end here."""
        if self._answer_stops.matched:
            return []
        pieces = self._sort_all(self._last_written())
        stop = (self._marker_stops and self._marker_stops.match) or self._stop_token
        if self._unknown_thought:
            pieces += self._sort_released(self._unknown_thought.finish(self._stop_token if is_whole else ""))
        if self._reply:
            pieces += self._up_to_answer_stop(self._reply.finish(is_whole, stop), self._last.may_stop)
        return pieces + _answer(self._answer_stops.flush())

    def _last_written(self) -> list[TokenText]:
        """Returns any unfinished character, and any text held back as the possible start of a marker stop."""
        rest = self._last._replace(text=self._detokenizer.unreleased_text(), is_hidden=False)
        if not self._marker_stops:
            return [rest]
        written = [] if self.stopped else self._marker_stops.push(rest)
        if self._stop_token and not self.stopped:
            written += self._marker_stops.push(rest._replace(text=self._stop_token, is_hidden=True, may_stop=True))
        return written + self._marker_stops.flush()

    def _up_to_marker_stop(self, written: TokenText) -> list[TokenText]:
        return self._marker_stops.push(written) if self._marker_stops else [written]

    def _sort_all(self, parts: list[TokenText]) -> list[Piece]:
        pieces: list[Piece] = []
        for written in parts:
            if self._unknown_thought and self._unknown_thought.watches(written):
                pieces += self._sort_released(self._unknown_thought.push(written))
            else:
                pieces += self._sort(written)
        return pieces

    def _sort_released(self, parts: list[TokenText | Text]) -> list[Piece]:
        pieces: list[Piece] = []
        for part in parts:
            pieces += [part] if isinstance(part, Text) else self._sort(part)
        return pieces

    def _sort(self, written: TokenText) -> list[Piece]:
        reply = self._reply
        if written.is_hidden and not (reply and reply.is_in_string):  # A call's arguments may quote a special token.
            is_in_answer = not reply or not (reply.is_thinking or reply.is_calling)
            may_stop = written.may_stop and is_in_answer and not self._answer_stops.matched
            return _answer(self._answer_stops.pass_hidden(written.text)) if may_stop else []
        pieces = reply.push(written.text, written.role) if reply else _answer(written.text)
        return self._up_to_answer_stop(pieces, written.may_stop)

    def _up_to_answer_stop(self, pieces: list[Piece], may_stop: bool) -> list[Piece]:
        released: list[Piece] = []
        for piece in pieces:
            if self._answer_stops.matched:
                break
            if isinstance(piece, Text) and piece.kind == "content":
                released += _answer(self._answer_stops.push(piece.text) if may_stop else piece.text)
            else:
                released += [*_answer(self._answer_stops.flush()), piece]
                self.has_called |= isinstance(piece, ToolCall)
        return released


def _answer(text: str) -> list[Piece]:
    return [Text("content", text)] if text else []
