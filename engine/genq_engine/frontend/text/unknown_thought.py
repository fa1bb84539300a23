"""Keeps reasoning out of the answer when the model marks it with special tokens that genq does not know."""

from collections.abc import Container

from genq_engine.frontend.replies.thoughts import UnknownMarkers
from genq_engine.frontend.text.token_text import TokenText
from genq_engine.interface import Text


class UnknownThought:
    """A reply that opens with an unknown special token is held back until it is clear what the token began.

    If another special token follows and then more text, the first part was reasoning, and that token opens a thought
    from then on. If the model ends its reply first, the tokens only wrapped the answer. In the middle of an answer
    nothing tells what an unknown pair of tokens means, so they are shown.
    """

    def __init__(self, markers: UnknownMarkers, end_texts: Container[str]) -> None:
        self._markers = markers
        self._end_texts = end_texts
        self._is_at_start = True
        self._proven_opener: str | None = None
        self._held: list[TokenText] = []
        self._has_text = False
        self._has_closed = False

    def watches(self, written: TokenText) -> bool:
        """Whether this text has to go through `push`. Other text can skip it."""
        return written.is_hidden or self._is_at_start or bool(self._held)

    def push(self, written: TokenText) -> list[TokenText | Text]:
        is_text = not written.is_hidden and bool(written.text.strip())
        if not self._held and not self._opens_a_thought(written):
            self._is_at_start &= not is_text
            is_shown = not self._is_at_start and written.text in self._markers.paired
            return [written._replace(is_hidden=False) if is_shown else written]
        if self._has_closed and is_text:
            return [*self._as_reasoning(), written._replace(text=written.text.lstrip("\n"))]
        self._held.append(written)
        self._has_closed |= written.is_hidden and self._has_text
        self._has_text |= is_text
        return []

    def finish(self, stop_token: str) -> list[TokenText | Text]:
        """A reply that did not end at EOS may still have been thinking, so its text is not given as the answer."""
        if not self._held or (stop_token in self._end_texts and not self._proven_opener):
            return list(self._held)
        return list(self._as_reasoning())

    def _opens_a_thought(self, written: TokenText) -> bool:
        may_open = self._is_at_start and written.text in self._markers.openers
        return written.is_hidden and (may_open or written.text == self._proven_opener)

    def _as_reasoning(self) -> list[Text]:
        text = "".join(written.text for written in self._held if not written.is_hidden).strip("\n")
        joiner = "\n" if self._proven_opener else ""
        self._proven_opener = self._held[0].text
        self._held = []
        self._is_at_start = self._has_text = self._has_closed = False
        return [Text("reasoning", joiner + text)] if text else []
