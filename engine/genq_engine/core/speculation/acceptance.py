"""How often guesses of some kind have been right lately."""

_PRIOR_WEIGHT = 4  # What is assumed without evidence counts as this many guesses.
_KEPT = 0.99  # The weight that evidence keeps each time it fades.


class Acceptance:
    __slots__ = ("_judged", "_right")

    def __init__(self) -> None:
        self._right = 0.0
        self._judged = 0.0

    def rate(self, prior: float) -> float:
        """The chance that the next guess is right. It is `prior` while there is no evidence."""
        return (self._right + _PRIOR_WEIGHT * prior) / (self._judged + _PRIOR_WEIGHT)

    def note(self, was_right: bool) -> None:
        self.fade()
        self._right += was_right
        self._judged += 1

    def fade(self) -> None:
        self._right *= _KEPT
        self._judged *= _KEPT
