"""Guesses a job's next tokens by finding its last few earlier in its own text.

A guess is only a chance to compute the logits of several positions in one pass. Every token is still drawn in turn,
by the job's own sampler, and a guess is followed for as long as it is what was drawn. So it changes no output.
"""

from array import array
from collections.abc import Sequence

_CLUES = (12, 4, 2)  # How many of the last tokens to look for. The longest that is found wins.
_FIRST_LENGTH = 3
_LONGEST_REST = 32


class Drafter:
    """Drafts grow while they are right. After wrong ones it rests, for twice as many steps each time."""

    def __init__(self) -> None:
        self._text = bytearray()  # The token ids, since searching bytes is quick.
        self._length = _FIRST_LENGTH
        self._rest = self._next_rest = 0

    def propose(self, token_ids: Sequence[int], most: int) -> list[int]:
        self._rest = max(self._rest - 1, 0)
        self._text += array("I", token_ids[len(self._text) // 4 :]).tobytes()
        for clue in _CLUES[:1] if self._rest else _CLUES:  # A long match is worth waking for.
            if clue < len(token_ids) and (end := self._last_before(self._text[-4 * clue :])):
                length = min(self._length, most)
                # A text that has begun to loop goes on past its own end.
                return (list(token_ids[end : end + length]) * length)[:length]
        return []

    def learn(self, proposed: int, accepted: int) -> None:
        self._length = 2 * proposed if accepted == proposed else max(accepted, _FIRST_LENGTH)
        if accepted > 1 or accepted == proposed:
            self._rest = self._next_rest = 0
        elif not accepted:
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 2, _LONGEST_REST)

    def _last_before(self, clue: bytearray) -> int:
        """The number of tokens up to the end of the latest earlier match, or 0."""
        start = self._text.rfind(clue, 0, len(self._text) - 4)
        while start > 0 and start % 4:
            start = self._text.rfind(clue, 0, start + len(clue) - 1)
        return 0 if start < 0 else (start + len(clue)) // 4
