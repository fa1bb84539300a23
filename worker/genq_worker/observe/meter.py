"""Counts what a worker does, in plain numbers that any thread may read."""

import time
from bisect import bisect_left
from collections import Counter, deque

from genq_engine.interface import Backend, Update
from genq_worker.jobs.assignment import Assignment

_RATE_WINDOW = 3.0


class Rate:
    """How fast a count has been growing lately."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()

    def update(self, now: float, count: int) -> float:
        """Returns the growth per second since the latest reading that is a window old, or else the first reading."""
        readings = self._readings
        readings.append((now, count))
        while len(readings) > 1 and readings[1][0] <= now - _RATE_WINDOW:
            readings.popleft()
        then, earlier = readings[0]
        return (count - earlier) / (now - then) if now > then else 0.0


class Histogram:
    """prometheus-client's histogram takes two locks for each value, and cannot record one value many times."""

    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # Not cumulative. The last is of values past every bound.
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


class Meter:
    def __init__(self, engine: Backend) -> None:
        self.output_tokens = 0
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.recoveries = 0
        self.resumptions = 0
        self.outcomes: Counter[str] = Counter()  # Of the jobs that have left the worker.
        # This includes the wait in the queue, which is long when a fleet starts from zero or runs a large batch.
        self.first_token = Histogram(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
        self.token_gaps = Histogram(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
        self._engine = engine
        self._submitted: dict[str, float] = {}  # Of jobs that have had no token, here or on another worker.
        self._last_token: dict[str, float] = {}

    @property
    def cache_use(self) -> float:
        return self._engine.stats().cache_use

    def note_claimed(self, assignment: Assignment) -> None:
        self.resumptions += assignment.claim.has_log
        self._submitted[assignment.execution_id] = time.monotonic() - assignment.claim.age / 1000

    def note_started(self, assignment: Assignment) -> None:
        if assignment.inherited_tokens:
            del self._submitted[assignment.execution_id]

    def note_updates(self, updates: list[Update]) -> None:
        """Tokens that a job gets at the same moment share the time since its last token evenly."""
        tokens: dict[str, int] = {}
        for update in updates:
            if update.token_ids:
                tokens[update.job_id] = tokens.get(update.job_id, 0) + len(update.token_ids)
        now = time.monotonic()
        for job_id, count in tokens.items():
            self.output_tokens += count
            if job_id in self._last_token:
                self.token_gaps.observe((now - self._last_token[job_id]) / count, count)
            elif job_id in self._submitted:
                self.first_token.observe(now - self._submitted.pop(job_id))
            self._last_token[job_id] = now

    def note_left(self, assignment: Assignment, outcome: str) -> None:
        """Called after the job's last update."""
        self.outcomes[outcome] += 1
        self._submitted.pop(assignment.execution_id, None)
        self._last_token.pop(assignment.execution_id, None)
        if assignment.cached_tokens is not None:  # It has been looked up in the cache.
            usage = assignment.usage
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
