"""Keeps a thought out of the answer when nothing but its place says that it is one."""

from collections.abc import Container

from genq_engine.text.pieces import Text, Written


class UnknownThought:
    """A reply that opens with an unknown special token is held back until it is clear what the token began.

    If another special token follows and then more text, the first part was reasoning. If the model ends its reply
    first, the tokens only wrapped the answer.
    """

    def __init__(self, openers: Container[str], end_texts: Container[str]) -> None:
        self.is_settled = False  # The rest of the reply needs no watching.
        self._openers = openers
        self._end_texts = end_texts
        self._held: list[Written] = []
        self._has_text = False
        self._has_closed = False

    def push(self, written: Written) -> list[Written | Text]:
        is_text = not written.is_hidden and bool(written.text.strip())
        if not self._held and not (written.is_hidden and written.text in self._openers):
            self.is_settled = is_text
            return [written]
        if self._has_closed and is_text:
            self.is_settled = True
            return [*self._as_reasoning(), written._replace(text=written.text.lstrip("\n"))]
        self._held.append(written)
        self._has_closed |= written.is_hidden and self._has_text
        self._has_text |= is_text
        return []

    def finish(self, stop_token: str) -> list[Written | Text]:
        """A reply that did not end at EOS may still have been thinking, so its text is not given as the answer."""
        self.is_settled = True
        return list(self._held) if stop_token in self._end_texts else list(self._as_reasoning())

    def _as_reasoning(self) -> list[Text]:
        text = "".join(written.text for written in self._held if not written.is_hidden).strip("\n")
        self._held = []
        return [Text("reasoning", text)] if text else []
