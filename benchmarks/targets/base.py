"""What the runner needs of a target."""

from typing import NamedTuple, Protocol

from benchmarks.workloads import Workload

# Seconds of silence before a target counts as stuck. A job may queue behind a whole slow batch.
PATIENCE = 900.0


class TokenCounts(NamedTuple):
    prompt: int
    output: int


class Target(Protocol):
    name: str
    # Set by a target that is too slow for a whole workload.
    job_limit: int | None

    def run(self, workload: Workload) -> list[TokenCounts]:
        """Runs every job to its end, and returns what the target counted, in the jobs' order."""
        ...
