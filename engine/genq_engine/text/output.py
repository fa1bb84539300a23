"""A job's output, from tokens to the pieces that readers see."""

from genq_engine.chat.reply import Reply
from genq_engine.text.detokenizer import Detokenizer
from genq_engine.text.pieces import Piece, Text
from genq_engine.text.stop_strings import StopStrings
from genq_protocol import ToolCall


class Output:
    """Its state depends only on the tokens pushed, so replaying them rebuilds it."""

    def __init__(self, detokenizer: Detokenizer, reply: Reply | None, stops: list[str]) -> None:
        """With no `reply`, all of the text is the answer."""
        self.has_called = False
        self._detokenizer = detokenizer
        self._reply = reply
        self._stops = StopStrings(stops)
        self._may_stop = True

    @property
    def stopped(self) -> bool:
        return self._stops.matched

    def push(self, token_id: int, may_stop: bool) -> list[Piece]:
        self._may_stop = may_stop
        return self._up_to_stop(self._sort(self._detokenizer.push(token_id)))

    def finish(self, is_whole: bool) -> list[Piece]:
        """Release what was held back. Call it once. `is_whole` says that the model chose to end here."""
        if self.stopped:
            return []
        pieces = self._sort(self._detokenizer.unreleased_text())
        if self._reply:
            pieces += self._reply.finish(is_whole)
        return self._up_to_stop(pieces) + _answer(self._stops.flush())

    def _sort(self, text: str) -> list[Piece]:
        return self._reply.push(text) if self._reply else _answer(text)

    def _up_to_stop(self, pieces: list[Piece]) -> list[Piece]:
        """Stop strings match the answer only."""
        released: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, Text) and piece.kind == "content":
                released += _answer(self._stops.push(piece.text) if self._may_stop else piece.text)
            else:
                released += [*_answer(self._stops.flush()), piece]
                self.has_called |= isinstance(piece, ToolCall)
            if self.stopped:
                break
        return released


def _answer(text: str) -> list[Piece]:
    return [Text("content", text)] if text else []
