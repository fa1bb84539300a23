"""The client for asyncio programs. `Client` runs this same code on a thread of its own."""

import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Self, Unpack

from genq import following
from genq.operations import cancelling, inspecting
from genq.operations.submitting import RequestFields, Submitter
from genq_protocol import Content, End, Event, JobConflict, QueueInfo, Request, Result, Status, WorkerInfo
from genq_protocol.result import raise_if_failed
from genq_protocol.store import DEFAULT_REDIS_URL, Endpoint, Store


def find_endpoint(redis_url: str | Endpoint | None) -> Endpoint:
    if isinstance(redis_url, Endpoint):
        return redis_url
    return Endpoint.from_url(redis_url or os.environ.get("GENQ_REDIS_URL") or DEFAULT_REDIS_URL)


def text_of(event: Event) -> str:
    if isinstance(event, End):
        raise_if_failed(event)
    return event.text if isinstance(event, Content) else ""


@dataclass(frozen=True)
class AsyncJob:
    """A handle on a job. It holds no state, and dropping it does nothing to the job."""

    id: str
    _store: Store = field(repr=False, compare=False)

    async def status(self) -> Status:
        (reply,) = await self._store.run("status", ids=[self.id])
        return self._known(reply)

    async def stream(self, after: int = 0, *, idle_timeout: float | None = None) -> AsyncGenerator[Event, None]:
        """Every event with a seq above `after`, up to the `end` event. Leaving early cancels nothing."""
        async with aclosing(following.stream_events(self._store, self.id, after, idle_timeout)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def text(self, *, idle_timeout: float | None = None) -> AsyncGenerator[str, None]:
        """The answer from its start, piece by piece as it is written. Raises `JobFailed`."""
        async with aclosing(self.stream(idle_timeout=idle_timeout)) as events:
            async for event in events:
                if piece := text_of(event):
                    yield piece

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to end. Raises `JobFailed`, or `TimeoutError`, which leaves the job running."""
        return await following.fetch_result(self._store, self.id, timeout)

    async def cancel(self) -> bool:
        """True if this call stopped the job, False if it had already ended or been cancelled."""
        return await self._cancel(delete=False)

    async def delete(self) -> None:
        """Cancel the job and remove every record of it."""
        await self._cancel(delete=True)

    async def retry(self) -> Self:
        """Run a failed or cancelled job afresh."""
        status = self._known(await self._store.run("retry", id=self.id))
        if status not in ("failed", "cancelled"):
            raise JobConflict(f"Job {self.id} is {status}. Only a failed or cancelled job can be retried.")
        return self

    async def _cancel(self, delete: bool) -> bool:
        (stopped,) = await cancelling.cancel(self._store, [self.id], delete)
        if stopped is None:
            raise inspecting.not_found(self.id)
        return stopped

    def _known(self, rq_status: bytes) -> Status:
        if (status := inspecting.parse_status(rq_status)) is None:
            raise inspecting.not_found(self.id)
        return status


class AsyncClient:
    """Belongs to one event loop, and uses a fixed few connections however many jobs it follows."""

    def __init__(self, redis_url: str | Endpoint | None = None, *, model: str | None = None) -> None:
        self.store = Store(find_endpoint(redis_url))
        self._submitter = Submitter(self.store, model or os.environ.get("GENQ_MODEL"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs go on running."""
        await self.store.close()

    async def submit(self, prompt: str | Sequence[int] | None = None, **fields: Unpack[RequestFields]) -> AsyncJob:
        """Queue one job. The same `job_id` and request give the same job; another request is a `JobConflict`."""
        (job_id,) = await self._submitter.submit([{"prompt": prompt, **fields}])
        return self.handle(job_id)

    async def submit_many(self, requests: Iterable[Request]) -> list[AsyncJob]:
        """Queue jobs in order. Nothing is queued unless every request is valid and free of conflicts."""
        return [self.handle(job_id) for job_id in await self._submitter.submit(requests)]

    async def _submit_large(self, requests: Iterable[Request]) -> list[AsyncJob]:
        return [self.handle(job_id) for job_id in await self._submitter.submit(requests, in_thread=True)]

    def handle(self, job_id: str) -> AsyncJob:
        """Like `job`, without checking that the job exists."""
        return AsyncJob(inspecting.checked_id(job_id), self.store)

    async def job(self, job_id: str) -> AsyncJob:
        job = self.handle(job_id)
        await job.status()
        return job

    async def cancel(self, job_id: str) -> bool:
        """True if this call stopped the job, False if it had already ended or been cancelled."""
        return await self.handle(job_id).cancel()

    async def delete(self, job_id: str) -> None:
        """Cancel the job and remove every record of it."""
        await self.handle(job_id).delete()

    async def as_completed(
        self, jobs: Iterable[AsyncJob], timeout: float | None = None
    ) -> AsyncGenerator[AsyncJob, None]:
        """Each job as it ends, however it ends."""
        async with aclosing(following.as_ended(self.store, (job.id for job in jobs), timeout)) as batches:
            async for batch in batches:
                for job_id in batch:
                    yield self.handle(job_id)

    async def jobs(self, group: str) -> list[AsyncJob]:
        """The jobs of a group, oldest first."""
        return [self.handle(job_id) for job_id in await inspecting.list_group(self.store, group)]

    async def cancel_group(self, group: str) -> int:
        """Returns how many jobs this call stopped."""
        return (await self._cancel_group(group, delete=False)).count(True)

    async def delete_group(self, group: str) -> int:
        """Returns how many jobs this call removed."""
        return sum(outcome is not None for outcome in await self._cancel_group(group, delete=True))

    async def workers(self) -> list[WorkerInfo]:
        return await inspecting.list_workers(self.store)

    async def queues(self) -> list[QueueInfo]:
        return await inspecting.list_queues(self.store)

    async def _cancel_group(self, group: str, delete: bool) -> list[bool | None]:
        ids = await inspecting.list_group(self.store, group)
        return await cancelling.cancel(self.store, ids, delete)
