"""Answers one call: queues its jobs, relays what they write, and cancels them if the caller leaves."""

import asyncio
import logging
import time
import uuid
from contextlib import AbstractAsyncContextManager, aclosing
from itertools import starmap

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from genq import AsyncJob
from genq.following import stream_events
from genq.gateway.jobs import Jobs
from genq.gateway.replies import failure, gateway_stopping
from genq.gateway.request_body import Reservation
from genq.gateway.tasks import all_of, first_of
from genq.gateway.whole import gather_response
from genq.gateway.writer import Writer
from genq.openai_api import Call
from genq.openai_api.chunks import Chunker
from genq_protocol.store import Store

log = logging.getLogger(__name__)


class Answer(Response):
    """Starlette's own responses choose a status before they start, and only its streams notice a disconnect."""

    def __init__(self, call: Call, reservation: Reservation, jobs: Jobs, store: Store, keep_alive: float) -> None:
        self._call = call
        self._reservation = reservation
        self._jobs = jobs
        self._store = store
        self._keep_alive = keep_alive
        self._job_id = call.id_prefix + uuid.uuid4().hex
        self._id = call.body.request_id or self._job_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        writer = Writer(send, self._id)
        answer = self._stream(writer) if self._call.body.stream else self._whole(writer)
        try:
            outcome = await first_of(answer, _until_disconnect(receive))
        except asyncio.CancelledError:  # Only the server does this, when its grace is over.
            outcome = await self._fail(writer, gateway_stopping())
        except Exception as error:
            outcome = await self._fail(writer, self._call.reworded(error))
        finally:
            if self._reservation.body:  # The parsed share is released when the submit ends, which may be later.
                self._reservation.body.release()
        log.info("%s %s after %.2f s", self._job_id, outcome, time.monotonic() - began)

    def _running(self) -> AbstractAsyncContextManager[list[AsyncJob]]:
        return self._jobs.running(self._call, self._job_id, name=self._id, on_submitted=self._release_input)

    def _release_input(self) -> None:
        """A call may wait long for a worker. Redis has its input by now, so the gateway need not keep it."""
        if self._reservation.body:
            self._reservation.shrink(self._call.drop_input())

    async def _whole(self, writer: Writer) -> str:
        async with self._running() as jobs:
            body = await gather_response(self._call, jobs, self._store, self._id)
        await writer.send_whole(200, body)
        return "answered 200"

    async def _stream(self, writer: Writer) -> str:
        async def relay(index: int, job: AsyncJob) -> None:
            async with aclosing(stream_events(self._store, job.id, after=0, idle_timeout=None)) as batches:
                async for events in batches:
                    await writer.send_events([chunk for event in events for chunk in chunker.chunks(index, event)])

        async with self._running() as jobs:
            chunker = Chunker(self._call, self._id)
            await first_of(all_of(starmap(relay, enumerate(jobs))), writer.keep_alive(self._keep_alive))
        await writer.end_events(chunker.closing_chunks())
        return "streamed"

    async def _fail(self, writer: Writer, error: Exception) -> str:
        reply = failure(error)
        if not writer.has_begun:
            await writer.send_whole(reply.status_code, [bytes(reply.body)])
        elif self._call.body.stream:
            await writer.end_events([reply.content])
        else:
            return "cut off"  # The caller can tell, since the body is shorter than its content-length.
        return f"answered {reply.status_code}"


async def _until_disconnect(receive: Receive) -> str:
    while (await receive())["type"] != "http.disconnect":
        pass
    return "disconnected"
