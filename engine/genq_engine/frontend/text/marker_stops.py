"""Matches stop strings that contain a special token or a marker. Those never reach the answer's text."""

from collections import deque

from genq_engine.frontend.text.stop_strings import StopStrings
from genq_engine.frontend.text.token_text import TokenText


class MarkerStops:
    """Sees everything that the model writes, before any of it is dropped or sorted."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._matcher = StopStrings(stops)
        self._held: deque[TokenText] = deque()

    @property
    def match(self) -> str | None:
        """The stop string that was written, once one has been."""
        if not self._matcher.matched:
            return None
        held = "".join(written.text for written in self._held)
        return next(stop for stop in self._stops if held.startswith(stop))

    def push(self, written: TokenText) -> list[TokenText]:
        """Return what is now known to come before any stop."""
        if not written.may_stop:
            return [written]
        self._held.append(written)
        length = len(self._matcher.push(written.text))
        released = []
        while self._held and len(self._held[0].text) <= length:
            released.append(self._held.popleft())
            length -= len(released[-1].text)
        if length:
            divided = self._held[0]
            released.append(divided._replace(text=divided.text[:length]))
            self._held[0] = divided._replace(text=divided.text[length:])
        return released

    def flush(self) -> list[TokenText]:
        """Return what was held back for a stop that never came. Call it last."""
        return [] if self._matcher.matched else list(self._held)
