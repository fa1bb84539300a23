"""A job's text, from tokens to the pieces that readers see."""

from genq_engine.text.detokenizer import Detokenizer
from genq_engine.text.stop_strings import StopStrings


class OutputText:
    """Its state depends only on the tokens pushed, so replaying them rebuilds it."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str]) -> None:
        self._detokenizer = detokenizer
        self._stops = StopStrings(stops)

    @property
    def stopped(self) -> bool:
        return self._stops.matched

    def push(self, token_id: int) -> str:
        return self._stops.push(self._detokenizer.push(token_id))

    def finish(self) -> str:
        """Release what was held back. Call it once."""
        if self.stopped:
            return ""
        return self._stops.push(self._detokenizer.unreleased_text()) + self._stops.flush()
