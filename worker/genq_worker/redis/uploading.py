"""Sends Redis a result that is too large to go with a report, where it would hold up leases and other jobs' events."""

import asyncio

from genq.outages import RETRY_DELAY
from genq_protocol import End, RedisUnavailable
from genq_protocol.errors import RedisRefused
from genq_protocol.store import Store
from genq_worker.jobs.assignment import Assignment


class Uploader:
    """One result at a time, which bounds the memory and leaves connections for claims and reports."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploading = asyncio.Lock()

    async def upload(self, assignment: Assignment, end: End) -> None:
        """Sits out an outage. Returns early if the job is cancelled or lost."""
        async with self._uploading:
            outcome = await asyncio.to_thread(assignment.success_fields, end)
            while assignment.awaits_upload:
                try:
                    await self._send(assignment, outcome)
                except RedisRefused:  # Redis is full, say. It still takes the last report of a job.
                    assignment.finish_with(end, outcome)
                except RedisUnavailable:
                    await asyncio.sleep(RETRY_DELAY)
                else:
                    assignment.finish_with(end, [])

    async def _send(self, assignment: Assignment, outcome: list[bytes]) -> None:
        """If the job is no longer ours it stores nothing, and the next report finds that out."""
        if key := await self._store.run("upload", id=assignment.id, execution=assignment.execution):
            await self._store.run_command("XADD", key, "NOMKSTREAM", "MAXLEN", "1", "*", *outcome)
