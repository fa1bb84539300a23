"""A worker's settings, apart from those of its engine."""

import re
import secrets
import socket
from dataclasses import dataclass, field

from genq_protocol import PRIORITIES
from genq_protocol.store import layout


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
    suspect_at: int = 2  # A job that may have caused this many deaths of workers is quarantined.
    attempts: int = 4  # A job that may have caused this many fails.

    @property
    def queues(self) -> list[str]:
        return [layout.queue_name(self.model, priority) for priority in PRIORITIES]

    @property
    def lease_ms(self) -> int:
        return round(self.lease * 1000)

    @property
    def renewal_interval(self) -> float:
        return self.lease / 4
