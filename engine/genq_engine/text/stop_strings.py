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

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
