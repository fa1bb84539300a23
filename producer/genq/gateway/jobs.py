"""Ties the lives of jobs to the call that asked for them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from genq import AsyncClient, AsyncJob, JobNotFound, RedisUnavailable
from genq.openai_api import Call
from genq.operations import cancelling, inspecting
from genq_protocol.store.retries import retry_through_outage

# A caller cannot fetch a result later, so it is kept only long enough for a slow reader or an outage.
RESULT_TTL = 300
_LARGE_BYTES = 2**17
_SHUTDOWN_PATIENCE = 3  # Seconds that a gateway which is stopping waits for Redis to come back.

log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._cleanups: set[asyncio.Task[None]] = set()
        self._to_cancel: list[str] = []
        self._cancelling = asyncio.Lock()

    @asynccontextmanager
    async def running(
        self, call: Call, job_id: str, name: str, on_submitted: Callable[[], None]
    ) -> AsyncIterator[list[AsyncJob]]:
        """Queue jobs, the first under `job_id`. Leaving by an exception, at any point, cancels them all."""
        ids = [job_id, *(f"{job_id}-{index}" for index in range(1, len(call.requests)))]
        shared = {"group": _group(name), "result_ttl": RESULT_TTL}
        named = (each.model_copy(update=shared | {"job_id": id}) for each, id in zip(call.requests, ids, strict=True))
        submit_many = self._client._submit_large if call.size > _LARGE_BYTES else self._client.submit_many
        submit = asyncio.create_task(submit_many(named))
        submit.add_done_callback(lambda _: on_submitted())
        unwanted = asyncio.get_running_loop().create_future()
        cleanup = asyncio.create_task(self._clean_up(submit, unwanted))
        self._cleanups.add(cleanup)
        cleanup.add_done_callback(self._cleanups.discard)
        try:
            yield await asyncio.shield(submit)
            ids = []
        finally:
            unwanted.set_result(ids)

    async def cancel(self, name: str) -> bool:
        """Whether this stopped any job of the calls with that name."""
        ids = await inspecting.list_group(self._client.store, _group(name))
        if not ids:
            raise JobNotFound("No call has this id: it was never made, or it ended more than a few minutes ago.")
        return any(await cancelling.cancel(self._client.store, ids, delete=False))

    async def settle(self) -> None:
        """Wait until the jobs of abandoned calls have been cancelled. Give up if Redis stops answering."""
        with suppress(RedisUnavailable):
            while self._cleanups:
                await asyncio.wait(self._cleanups, timeout=_SHUTDOWN_PATIENCE)
                if self._cleanups:  # Thousands of calls take a while to end. Only an outage is a reason to give up.
                    await self._client.store.run("status", ids=[])

    async def _clean_up(self, submit: asyncio.Task[list[AsyncJob]], unwanted: asyncio.Future[list[str]]) -> None:
        # A cancel must not overtake the submit. One that failed may still have queued some of the jobs.
        await asyncio.gather(submit, return_exceptions=True)
        if ids := await unwanted:
            self._to_cancel += ids
            async with self._cancelling:
                await self._cancel_unwanted()

    async def _cancel_unwanted(self) -> None:
        """Thousands of calls can end at once, as when the gateway stops, so their jobs are cancelled together."""
        ids, self._to_cancel = self._to_cancel, []
        store = self._client.store
        try:
            await retry_through_outage(store, lambda: cancelling.cancel(store, ids, delete=False))
        except RedisUnavailable as error:
            for job_id in ids:
                log.warning("%s could not be cancelled, and may still run. %s", job_id, error)


def _group(name: str) -> str:
    """The prefix keeps the jobs of other producers out of a caller's reach."""
    return f"gateway:{name}"
