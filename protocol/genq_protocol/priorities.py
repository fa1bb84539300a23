"""Priorities, and the share of work that keeps the less urgent ones from starving."""

from typing import Literal, get_args

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)

LOW_PRIORITY_INTERVAL = 16  # While urgent work keeps arriving, one start in this many goes to less urgent work.


class LowPriorityShare:
    """Counts urgent starts, and says when less urgent work is due. Claims and the scheduler each keep one."""

    def __init__(self) -> None:
        self._urgent_starts = 0

    @property
    def starts_until_due(self) -> int:
        return max(0, LOW_PRIORITY_INTERVAL - 1 - self._urgent_starts)

    @property
    def is_due(self) -> bool:
        return self.starts_until_due == 0

    def note_urgent_starts(self, count: int = 1) -> None:
        self._urgent_starts += count

    def note_served(self) -> None:
        self._urgent_starts = 0
