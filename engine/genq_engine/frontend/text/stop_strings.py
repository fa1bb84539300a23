"""Ends the text at a stop string, and holds back whatever might be the start of one."""


class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def push(self, text: str) -> str:
        """Return the text that is now known to come before any stop."""
        if not self._stops:
            return text
        text = self._held + text
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.matched, self._held = True, ""
            return text[: min(matches)]
        safe = min(_partial_match_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def pass_hidden(self, token: str) -> str:
        """Take a special token that is not shown. A stop such as "<|" matches if it overlaps the token's start.

        The overlap must be at least two characters, since a stop such as "<" is meant for ordinary text.
        """
        text, token_start = self._held + token, len(self._held)
        found = (text.find(stop, max(0, token_start + 2 - len(stop))) for stop in self._stops)
        if matches := [start for start in found if 0 <= start <= token_start]:
            self.matched, self._held = True, ""
            return text[: min(matches)]
        return ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
