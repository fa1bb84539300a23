"""How fast a count has been growing lately."""

from collections import deque

_WINDOW = 3.0


class Rate:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def update(self, now: float, count: int) -> float:
        """Growth a second, since the latest reading that is at least a window old, or else the first."""
        readings = self._readings
        readings.append((now, count))
        while len(readings) > 1 and readings[1][0] <= now - _WINDOW:
            readings.popleft()
        then, earlier = readings[0]
        return (count - earlier) / (now - then) if now > then else 0.0
