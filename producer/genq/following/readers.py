"""The ways to follow a job: stream its events, wait for it to end, or read its result."""

import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from genq.following.cursor import Cursor, LogChanged
from genq.following.waiting import Deadline, Waiter
from genq.operations.inspecting import read_statuses
from genq.pacing import wait_for_next_slice
from genq_protocol import Event, JobFailed, Result, Sampling
from genq_protocol.result import ResultBuilder
from genq_protocol.store import Store, layout, records

_ENDED = ("finished", "failed", "cancelled", None)  # None is the status of a job that does not exist.


async def stream_events(
    store: Store, job_id: str, after: int, idle_timeout: float | None
) -> AsyncGenerator[list[Event], None]:
    """Every event with a seq above `after`, once and in order, as many at a time as are ready."""
    if not isinstance(after, int) or after < 0:
        raise ValueError("after: give the seq of the last event that you have, or 0")
    waiter = Waiter(store, Deadline(idle_timeout, f"Job {job_id} sent no event"))
    cursor = Cursor(job_id, after, waiter)
    with store.subscriptions.listen([store.channels["events"] + job_id], cursor.on_message):
        while True:
            seq = cursor.seq
            try:
                events = await cursor.advance()
            except LogChanged as change:
                raise change.error from None
            if events:
                yield events
            if cursor.seq != seq:  # An event that was skipped is a sign of life too.
                waiter.deadline.restart()
            if cursor.ended:
                return
            if cursor.has_backlog:
                await wait_for_next_slice()
            else:
                await waiter.sleep()


async def as_ended(store: Store, ids: Iterable[str], timeout: float | None) -> AsyncGenerator[list[str], None]:
    """The ids of jobs as they end. One that has been deleted or has expired counts as ended."""
    prefix = store.channels["ended"]
    waiting = dict.fromkeys(ids)
    waiter = Waiter(store, Deadline(timeout, "Not every job ended"))
    notified: set[str] = set()

    def on_message(channel: str, _message: bytes | None) -> None:
        notified.add(channel.removeprefix(prefix))
        waiter.news.notify()

    async def ended_among(ids: list[str]) -> list[str]:
        statuses = await waiter.with_retries(lambda: read_statuses(store, ids))
        return [id for id, status in zip(ids, statuses, strict=True) if status in _ENDED]

    with store.subscriptions.listen([prefix + job_id for job_id in waiting], on_message):
        next_poll = 0.0
        while True:
            due = [job_id for job_id in notified if job_id in waiting]
            notified.clear()
            if not due or time.monotonic() >= next_poll:
                due = list(waiting)
                next_poll = time.monotonic() + waiter.poll_interval
            if ended := await ended_among(due):
                for job_id in ended:
                    del waiting[job_id]
                yield ended
            if not waiting:
                return
            await waiter.sleep()


async def read_so_far(store: Store, job_id: str) -> tuple[str, list[Event]]:
    """A job's queue, and the events that it has now."""
    waiter = Waiter(store, Deadline(None, f"Job {job_id} could not be read"))
    while True:
        cursor = Cursor(job_id, 0, waiter)
        events: list[Event] = []
        with suppress(LogChanged):  # The job was retried between two pages, so read its new run.
            log = await cursor.load_page()
            await cursor.catch_up(events.append)
            return log.queue.decode(), events


async def fetch_result(store: Store, job_id: str, timeout: float | None) -> Result:
    waiter = Waiter(store, Deadline(timeout, f"Job {job_id} did not end"))
    while True:
        with suppress(LogChanged):  # The job was retried between two pages, so wait for its new run.
            if result := await _read_result(job_id, waiter):
                return result
        seconds = waiter.deadline.remaining()
        with suppress(TimeoutError):
            async with aclosing(as_ended(store, [job_id], seconds)) as ending:
                await anext(ending)


async def _read_result(job_id: str, waiter: Waiter) -> Result | None:
    """None if the job has not ended."""
    cursor = Cursor(job_id, 0, waiter)
    log = await cursor.load_page(only_if_ended=True)
    if not log.ended:
        return None
    builder = ResultBuilder()
    await cursor.catch_up(builder.add)
    if not cursor.ended:  # Redis has lost the job's last writes, and it is running again.
        return None
    asked = Sampling()
    if log.request:
        with suppress(JobFailed):  # A newer client may have written it. The job has a result all the same.
            asked = records.read_request(log.request).sampling
    model, _priority = layout.parse_queue_name(log.queue.decode())
    return builder.build(model, asked)
