"""Fetches what is too large to come with a claim: a long request, and the log of a job that is being resumed."""

import asyncio
from typing import Any

from genq.following import StoredLog
from genq.parsing import parse_gently
from genq_protocol import JobFailed
from genq_worker.jobs.assignment import Assignment
from genq_worker.jobs.transcript import Transcript
from genq_worker.redis.session import RedisSession


class Fetcher:
    """One request and one page of a log are fetched at a time, which leaves connections for claims and reports."""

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
            if not entries:  # Redis has lost writes. It will see that in the first report, and put the job back.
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
        """Sits out an outage. None if the job is over."""
        reply = None
        while reply is None and not assignment.is_over:
            async with lock:
                reply = await self._session.attempt(script, id=assignment.id, **arguments)
        return reply
