"""Answers one call: queues its jobs, relays what they write, and cancels them if the caller leaves."""

import asyncio
import logging
import time
import uuid
from contextlib import aclosing
from itertools import starmap

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from genq import AsyncJob
from genq.following import stream_events
from genq.gateway.event_stream import EventStream
from genq.gateway.jobs import Jobs
from genq.gateway.replies import Reply, failure
from genq.gateway.tasks import all_of, first_of
from genq.openai_api import ApiError, Call, response_body
from genq.openai_api.chunks import Chunker
from genq_protocol.store import Store

log = logging.getLogger(__name__)


class Answer(Response):
    """Starlette's own responses choose a status before they start, and only its streams notice a disconnect."""

    def __init__(self, call: Call, jobs: Jobs, store: Store, keep_alive: float) -> None:
        self._call = call
        self._jobs = jobs
        self._store = store
        self._keep_alive = keep_alive
        self._job_id = call.id_prefix + uuid.uuid4().hex
        self._id = call.body.request_id or self._job_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        stream = EventStream(send, self._id)

        async def give(reply: Reply) -> str:
            if stream.has_begun:
                await stream.end([reply.content])
            else:
                reply.headers["x-request-id"] = self._id
                await reply(scope, receive, send)
            return f"answered {reply.status_code}"

        async def answer() -> str:
            return await self._stream(stream) if self._call.body.stream else await give(await self._whole())

        try:
            outcome = await first_of(answer(), _until_disconnect(receive))
        except asyncio.CancelledError:  # Only the server does this, when its grace is over.
            outcome = await give(failure(ApiError(503, "The gateway is stopping. Ask again.", code="gateway_stopping")))
        except Exception as error:
            outcome = await give(failure(self._call.reworded(error)))
        log.info("%s %s after %.2f s", self._job_id, outcome, time.monotonic() - began)

    async def _whole(self) -> Reply:
        async with self._jobs.running(self._call.requests, self._job_id, name=self._id) as jobs:
            return Reply(response_body(self._call, await all_of(job.result() for job in jobs), self._id))

    async def _stream(self, stream: EventStream) -> str:
        chunker = Chunker(self._call, self._id)

        async def relay(index: int, job: AsyncJob) -> None:
            async with aclosing(stream_events(self._store, job.id, after=0, idle_timeout=None)) as batches:
                async for events in batches:
                    await stream.write(chunk for event in events for chunk in chunker.chunks(index, event))

        async with self._jobs.running(self._call.requests, self._job_id, name=self._id) as jobs:
            await first_of(all_of(starmap(relay, enumerate(jobs))), stream.keep_alive(self._keep_alive))
        await stream.end(chunker.closing_chunks())
        return "streamed"


async def _until_disconnect(receive: Receive) -> str:
    while (await receive())["type"] != "http.disconnect":
        pass
    return "disconnected"
