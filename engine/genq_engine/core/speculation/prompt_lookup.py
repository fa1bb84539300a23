"""Guesses a job's next tokens by finding its last few tokens earlier in its own text."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

_SUFFIX_LENGTHS = (12, 4, 2)  # How many of the last tokens to look for. The longest suffix that is found wins.
_FIRST_DRAFT_LENGTH = 3
_LONGEST_REST = 32  # In steps.
_ID_BYTES = 4


class Match(NamedTuple):
    length: int  # At least this many of the text's last tokens appear earlier in it. 0 if there is no match.
    following: list[int]  # The tokens that came after them there.


class Drafter:
    """Drafts grow longer while they are right. After wrong ones, the drafter rests for twice as long each time."""

    def __init__(self) -> None:
        self._text = bytearray()  # The token ids, as bytes, since searching bytes is quick.
        self._length = _FIRST_DRAFT_LENGTH
        self._rest = self._next_rest = 0

    def propose(self, token_ids: Sequence[int], most: int) -> list[int]:
        self._rest = max(self._rest - 1, 0)
        suffix_lengths = _SUFFIX_LENGTHS[:1] if self._rest else _SUFFIX_LENGTHS  # A long match interrupts a rest.
        return self.look_up(token_ids, min(self._length, most), suffix_lengths).following

    def look_up(self, token_ids: Sequence[int], length: int, suffix_lengths: Sequence[int] = _SUFFIX_LENGTHS) -> Match:
        """Guess the next `length` tokens, however the earlier guesses fared."""
        known = len(self._text) // _ID_BYTES
        self._text += array("I", token_ids[known:]).tobytes()
        for suffix_length in suffix_lengths:
            if suffix_length < len(token_ids) and (end := self._end_of_last_match(suffix_length)):
                following = list(token_ids[end : end + length])
                # If the text ends before the draft does, the text has begun to loop, so the draft loops too.
                return Match(suffix_length, (following * length)[:length])
        return Match(0, [])

    def learn(self, proposed: int, accepted: int) -> None:
        self._length = 2 * proposed if accepted == proposed else max(accepted, _FIRST_DRAFT_LENGTH)
        if accepted > 1 or accepted == proposed:
            self._rest = self._next_rest = 0
        elif not accepted:
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest + 2, _LONGEST_REST)

    def _end_of_last_match(self, suffix_length: int) -> int:
        """The position just after the latest earlier copy of the text's last tokens, or 0 if there is none."""
        suffix = self._text[-_ID_BYTES * suffix_length :]
        start = self._text.rfind(suffix, 0, len(self._text) - _ID_BYTES)
        while start > 0 and start % _ID_BYTES:  # A match that begins inside an id does not count.
            start = self._text.rfind(suffix, 0, start + len(suffix) - 1)
        return 0 if start < 0 else (start + len(suffix)) // _ID_BYTES
