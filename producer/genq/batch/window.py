"""Bounds how much of a batch is in Redis at once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from genq.batch.rows import Row
from genq_protocol.fleet import WorkerInfo, slots_by_model

JOBS_PER_SLOT = 4  # One job runs, and enough are queued that a worker never waits for the next submit.
_FEWEST_JOBS = 1000  # A backlog for an autoscaler to see while the fleet is small.
_MOST_JOBS = 50_000
_MOST_BYTES = 128 * 2**20
_MOST_MEMORY = 256 * 2**20  # Token ids and short messages take many times their size once they are parsed.
_SUBMIT_JOBS = 200
_SUBMIT_BYTES = 4 * 2**20


class Window:
    """Holds each row, with the ids of its jobs, from before they are submitted until they are deleted."""

    def __init__(self, fixed_limit: int | None) -> None:
        self.rows: dict[str, Row] = {}  # By job id.
        self._fixed_limit = fixed_limit
        self._slots = Counter[str]()
        self._models: set[str | None] = set()
        self._bytes = 0
        self._memory = 0

    @property
    def limit(self) -> int:
        slots = sum(self._slots[model] for model in self._models if model)
        return self._fixed_limit or min(max(JOBS_PER_SLOT * slots, _FEWEST_JOBS), _MOST_JOBS)

    @property
    def has_room(self) -> bool:
        """Whether one more submit would fit."""
        is_light = self._bytes < _MOST_BYTES and self._memory < _MOST_MEMORY
        return is_light and len(self.rows) + self._submit_jobs <= self.limit

    def fit_to(self, workers: Sequence[WorkerInfo]) -> None:
        self._slots = slots_by_model(workers)

    def in_submits(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Groups the rows that are submitted together."""
        together: list[Row] = []
        jobs = size = 0
        for row in rows:
            together.append(row)
            jobs += len(row.requests)
            size += row.size
            if jobs >= self._submit_jobs or size >= _SUBMIT_BYTES:
                yield together
                together = []
                jobs = size = 0
        if together:
            yield together

    def add(self, row: Row) -> None:
        self.rows.update(dict.fromkeys(row.job_ids, row))
        self._models.add(row.requests[0].model)
        self._bytes += row.size
        self._memory += row.memory

    def remove(self, row: Row) -> None:
        for job_id in row.job_ids:
            del self.rows[job_id]
        self._bytes -= row.size
        self._memory -= row.memory

    @property
    def _submit_jobs(self) -> int:
        return min(max(self.limit // 8, 1), _SUBMIT_JOBS)
