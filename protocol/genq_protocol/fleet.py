"""What can be seen of jobs, queues and workers from outside."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from genq_protocol.priorities import Priority
from genq_protocol.schema import Output

Status = Literal["scheduled", "queued", "running", "finished", "cancelled", "failed"]


class WorkerInfo(Output):
    name: str
    model: str
    revision: str | None
    device: str
    dtype: str
    max_jobs: int
    max_context: int
    running: int
    draining: bool
    tokens_per_second: float = 0.0  # Output tokens, over the last three seconds.
    cache_use: float = 0.0  # The share of KV blocks that running jobs hold, from 0 to 1.


class QueueInfo(Output):
    model: str
    priority: Priority
    queued: int
    running: int
    oldest_wait: float  # Seconds that the job at the front has been queued.


def slots_by_model(workers: Iterable[WorkerInfo]) -> Counter[str]:
    """How many jobs can run at once, on the workers that still take any."""
    slots = Counter[str]()
    for worker in workers:
        slots[worker.model] += 0 if worker.draining else worker.max_jobs
    return slots
