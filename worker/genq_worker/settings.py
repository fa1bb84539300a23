"""What a worker is, apart from its engine."""

import re
import secrets
import socket
from dataclasses import dataclass, field
from typing import Any

from genq_protocol import PRIORITIES, JobFailed
from genq_protocol.store import layout, records


def _new_name() -> str:
    return f"{re.sub(r'[^A-Za-z0-9-]', '-', socket.gethostname())}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class WorkerSettings:
    model: str  # The name that producers ask for.
    name: str = field(default_factory=_new_name)
    affinity: bool = True  # Whether a conversation's next turn waits a moment for this worker.
    saw_primary: bool = False  # Whether Redis was a primary before the model loaded. If so, a replica is waited out.
    lease: float = 4.0  # Seconds of silence after which its jobs go to another worker.
    grace: float = 25.0  # Seconds that running jobs get to finish once it is told to stop.
    step_timeout: float = 300.0  # Seconds after which one step counts as stuck, and no longer as slow.
    wait_for_larger: float = 300.0  # Seconds that a half-written job waits when only smaller workers are left.
    suspect_at: int = 2  # A job that has been on so many workers that died is run alone.
    attempts: int = 4  # At so many, it fails.

    @property
    def queues(self) -> list[str]:
        return [layout.queue_name(self.model, priority) for priority in PRIORITIES]

    @property
    def crash_terms(self) -> dict[str, Any]:
        """What a script needs in order to charge a job with a worker's death, and to end it at the last one."""
        failure = JobFailed(
            "worker_lost", f"{self.attempts} workers died or hung with this job, the last of them running it alone."
        )
        error = {"code": failure.code, "message": failure.message}
        return {"attempts": self.attempts, "error": error, "outcome": records.failure_fields(failure, self.name)}

    @property
    def lease_ms(self) -> int:
        return round(self.lease * 1000)

    @property
    def renewal_interval(self) -> float:
        return self.lease / 4
