"""Counts what a worker does, in plain numbers that any thread may read."""

from genq_engine import Engine, Update


class Meter:
    def __init__(self, engine: Engine) -> None:
        self.output_tokens = 0
        self._pool = engine.scheduler.pool

    @property
    def cache_use(self) -> float:
        """Blocks that are only kept for reuse count as free."""
        return 1 - self._pool.free / self._pool.size

    def note_updates(self, updates: list[Update]) -> None:
        self.output_tokens += sum([len(update.token_ids) for update in updates])
