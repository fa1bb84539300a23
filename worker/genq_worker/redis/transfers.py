"""Moves data that is too large for a claim or a report, where it would hold up leases and other jobs' events."""

import asyncio
from typing import Any

from genq.following import StoredLog
from genq.following.parsing import parse_gently
from genq_protocol import End, JobFailed
from genq_protocol.errors import RedisRefused
from genq_protocol.store import Store
from genq_protocol.store.retries import retry_until
from genq_worker.jobs.assignment import Assignment, Uploaded
from genq_worker.jobs.reports import awaits_upload, success_fields
from genq_worker.jobs.transcript import Transcript
from genq_worker.redis.session import RedisSession


class Fetcher:
    """Fetches a long request, and the log of a job that is being resumed.

    It fetches one request and one page of a log at a time, which leaves connections for claims and reports.
    """

    def __init__(self, session: RedisSession) -> None:
        self._session = session
        self._fetching_request = asyncio.Lock()
        self._fetching_log = asyncio.Lock()

    async def complete(self, assignment: Assignment) -> None:
        """Returns early if the job is over. Raises `JobFailed` if its log is damaged."""
        if not assignment.is_log_loaded:
            await self._load_log(assignment)
        if not assignment.claim.data:
            data = await self._fetch(self._fetching_request, assignment, "request")
            assignment.claim = assignment.claim._replace(data=data or b"")

    async def _load_log(self, assignment: Assignment) -> None:
        transcript, seq = Transcript(), assignment.claim.base
        while seq < assignment.claim.last_seq:
            if not (reply := await self._fetch(self._fetching_log, assignment, "read", first=seq + 1)):
                return
            entries = StoredLog(*reply).entries
            if not entries:  # Redis has lost writes. The first report will show that, and the job is put back.
                break
            try:
                for entry in entries:
                    transcript.add(await parse_gently(entry))
            except JobFailed:
                assignment.resume_from(Transcript())
                raise
            seq += len(entries)
        assignment.resume_from(transcript)

    async def _fetch(self, lock: asyncio.Lock, assignment: Assignment, script: str, **arguments: Any) -> Any | None:
        """Waits for Redis during an outage. Returns None if the job is over."""

        async def call() -> Any:
            async with lock:
                return await self._session.call(script, id=assignment.id, **arguments)

        reply = None
        while reply is None and not assignment.is_over:  # A deleted job gives None until a report finds it gone.
            reply = await retry_until(call, stop=lambda: assignment.is_over)
        return reply


class Uploader:
    """Uploads large results. It takes one at a time, which bounds memory and leaves connections for other calls."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploading = asyncio.Lock()

    async def upload(self, assignment: Assignment, end: End) -> None:
        """Waits for Redis during an outage. Returns early if the job is cancelled or lost."""
        async with self._uploading:
            outcome = await asyncio.to_thread(success_fields, assignment, end)
            try:
                await retry_until(
                    lambda: self._send(assignment, end, outcome),
                    stop=lambda: not awaits_upload(assignment),
                    unless=lambda error: isinstance(error, RedisRefused),
                )
            except RedisRefused:  # Redis may be full. It still accepts a job's last report, so the result goes in that.
                assignment.uploaded = Uploaded(end, outcome)

    async def _send(self, assignment: Assignment, end: End, outcome: list[bytes]) -> None:
        """If the job is no longer this worker's, nothing is stored, and the next report finds that out."""
        if key := await self._store.run("upload", id=assignment.id, execution=assignment.execution):
            await self._store.run_command("XADD", key, "NOMKSTREAM", "MAXLEN", "1", "*", *outcome)
        assignment.uploaded = Uploaded(end, outcome=[])
