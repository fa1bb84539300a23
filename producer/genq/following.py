"""Follows running jobs. Pub/sub is the fast path, and the log is the truth."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple, TypeVar

from genq.inspecting import not_found, read_statuses
from genq.pacing import SLICE_BYTES, take_turn
from genq.parsing import parse_gently
from genq_protocol import End, Event, GenqError, JobConflict, JobFailed, RedisUnavailable, Result, Sampling
from genq_protocol.events import LogEntry, UnknownEvent
from genq_protocol.result import ResultBuilder, end_is_lost
from genq_protocol.store import Store, layout, records
from genq_protocol.store.retries import RETRY_DELAY, retry_through_outage
from genq_protocol.store.wakeup import Wakeup

T = TypeVar("T")

_SHORTEST_CALL = 1.0  # Even `timeout=0` gives Redis this long to answer.
_POLL_INTERVAL = 0.5
_POLLS_PER_SECOND = 500  # For the whole client, however many jobs it follows.
_MOST_UNREAD = 256
_MOST_UNREAD_BYTES = 2**18
_MARK_BYTES = 1024  # Enough of an entry to tell it from one that replaced it: its time is near the start.
_ENDED = ("finished", "failed", "cancelled", None)  # None is the status of a job that does not exist.


class StoredLog(NamedTuple):
    """One page of a job's log. read.lua describes the fields."""

    base: int
    ended: int
    entries: list[bytes]
    last_seq: int
    queue: bytes
    request: bytes
    mark: bytes


class _Deadline:
    def __init__(self, seconds: float | None, what: str) -> None:
        if not isinstance(seconds, int | float | None):
            raise ValueError("timeout: give a number of seconds, or None")
        self._seconds = math.inf if seconds is None else seconds
        self._what = what
        self.restart()

    def restart(self) -> None:
        self._at = time.monotonic() + self._seconds

    @property
    def left(self) -> float:
        return self._at - time.monotonic()

    def missed(self) -> TimeoutError:
        return TimeoutError(f"{self._what} within {self._seconds:g} s. Nothing was cancelled.")

    def remaining(self) -> float:
        """Raises once the time is up."""
        if (left := self.left) <= 0:
            raise self.missed()
        return left


class _Waiter:
    """Sleeps until there is news, the time is up, or a poll is due."""

    def __init__(self, store: Store, deadline: _Deadline) -> None:
        self._store = store
        self.deadline = deadline
        self.news = Wakeup()

    @property
    def poll_interval(self) -> float:
        return max(_POLL_INTERVAL, len(self._store.subscriptions) / _POLLS_PER_SECOND)

    async def sleep(self) -> None:
        # What has already arrived is read even when the time is up.
        await self.news.wait(0 if self.news.is_pending else min(self.poll_interval, self.deadline.remaining()))

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Sit out an outage, until the time is up."""

        async def in_time() -> T:
            try:
                async with asyncio.timeout(max(self.deadline.left, _SHORTEST_CALL)):
                    return await call()
            except TimeoutError:
                raise self.deadline.missed() from None
            except RedisUnavailable as error:
                if self.deadline.left < RETRY_DELAY and self._store.ever_reached and not self._store.closed:
                    await asyncio.sleep(self.deadline.left)
                    raise TimeoutError(f"{self.deadline.missed()} {error}") from error
                raise

        return await retry_through_outage(self._store, in_time)

    async def read_page(self, job_id: str, after: int, only_if_ended: bool) -> StoredLog:
        arguments = {"id": job_id, "first": after + 1, "mark_bytes": _MARK_BYTES, "only_if_ended": only_if_ended}
        reply = await self.patiently(lambda: self._store.run("read", **arguments))
        if reply is None:
            raise not_found(job_id)
        return StoredLog(*reply)


class _LogChanged(Exception):
    """The log no longer leads on from what a cursor has read. `error` tells a reader that cannot start again."""

    def __init__(self, error: GenqError) -> None:
        self.error = error


class _Cursor:
    """A reader's place in one job's log. It holds about a page of the log at most, however long that is."""

    def __init__(self, job_id: str, after: int, waiter: _Waiter) -> None:
        self.seq = after
        self.ended = False
        self._job_id = job_id
        self._waiter = waiter
        self._mark: bytes | None = None  # How the entry at `seq` begins, once this cursor has read one.
        self._stored: deque[bytes] = deque()  # The rest of the last page.
        self._heard: deque[bytes] = deque()
        self._heard_bytes = 0
        self._has_next_page = False
        self._may_have_missed = True

    @property
    def has_backlog(self) -> bool:
        """Whether there is more to read without waiting for the job."""
        return bool(self._stored or self._heard or self._has_next_page)

    def hear(self, _channel: str, entry: bytes | None) -> None:
        is_stalled = len(self._heard) == _MOST_UNREAD or self._heard_bytes >= _MOST_UNREAD_BYTES
        if entry is None or is_stalled:
            self._may_have_missed = True
        elif not self._may_have_missed:
            self._heard.append(entry)
            self._heard_bytes += len(entry)
        self._waiter.news.notify()

    async def advance(self) -> list[Event]:
        """Some of the events that come next, if there are any yet."""
        if not self._stored:
            if self._heard and not (self._may_have_missed or self._has_next_page):
                seq = self.seq
                events = await self._take_heard()
                if self.seq != seq:
                    return events
            await self.turn_page()
        return await self._take_stored()

    async def catch_up(self, take: Callable[[Event], None]) -> None:
        """Give `take` each event that the log holds so far."""
        while True:
            for event in await self.advance():
                take(event)
            if self.ended or not self.has_backlog:
                return
            await take_turn()

    async def turn_page(self, only_if_ended: bool = False) -> StoredLog:
        self._may_have_missed = False
        self._heard.clear()  # Whatever has been published is in the log.
        self._heard_bytes = 0
        page = await self._waiter.read_page(self._job_id, self.seq, only_if_ended)
        is_at_start = self._mark is None and self.seq in (0, page.base)
        if is_at_start:
            self.seq = page.base
        else:
            self._check_leads_on(page)
        if page.ended and page.last_seq == self.seq:
            if is_at_start or self._mark:  # Otherwise the caller has had the end event already.
                raise end_is_lost()
            self.ended = True
        self._stored.extend(page.entries)
        # The log of an ended job goes on until its end event.
        self._has_next_page = bool(page.ended) or self.seq + len(page.entries) < page.last_seq
        return page._replace(entries=[])

    def _check_leads_on(self, page: StoredLog) -> None:
        if page.base >= self.seq:
            message = f"Job {self._job_id} was retried while it was being read. Read it from the start."
            raise _LogChanged(JobConflict(message))
        if page.last_seq < self.seq or self._mark not in (None, page.mark):
            message = f"Redis no longer holds the events read from job {self._job_id}, to seq {self.seq}."
            raise _LogChanged(JobFailed("log_lost", message))

    async def _take_stored(self) -> list[Event]:
        events: list[Event] = []
        for entry in _first_slice(self._stored):
            try:
                event = await parse_gently(entry)
                if event.seq != self.seq + 1:
                    raise JobFailed("internal_error", f"The job's log is damaged: it has no seq {self.seq + 1}.")
            except JobFailed:
                if not events:
                    raise
                break  # The reader gets the events before the damage, and the error on its next call.
            self._stored.popleft()
            self._accept(entry, event, events)
            if self.ended:
                break
        return events

    async def _take_heard(self) -> list[Event]:
        """Anything amiss sends the reader to the log."""
        events: list[Event] = []
        for entry in _first_slice(self._heard):
            self._heard.popleft()
            self._heard_bytes -= len(entry)
            if entry[:_MARK_BYTES] == self._mark:
                continue
            try:
                event = await parse_gently(entry)
            except JobFailed:
                event = None
            if event and event.seq < self.seq:  # It was in a page too.
                continue
            if not event or event.seq != self.seq + 1:
                self.hear("", None)
                break
            self._accept(entry, event, events)
            if self.ended:
                break
        return events

    def _accept(self, entry: bytes, event: LogEntry, events: list[Event]) -> None:
        self.seq, self._mark = event.seq, entry[:_MARK_BYTES]
        self.ended = isinstance(event, End)
        if not isinstance(event, UnknownEvent):
            events.append(event)


def _first_slice(entries: deque[bytes]) -> list[bytes]:
    """As many entries as can be parsed without a pause, or else one."""
    taken: list[bytes] = []
    size = 0
    for entry in entries:
        size += len(entry)
        if taken and size > SLICE_BYTES:
            break
        taken.append(entry)
    return taken


async def stream_events(
    store: Store, job_id: str, after: int, idle_timeout: float | None
) -> AsyncGenerator[list[Event], None]:
    """Every event with a seq above `after`, once and in order, as many at a time as are ready."""
    if not isinstance(after, int) or after < 0:
        raise ValueError("after: give the seq of the last event that you have, or 0")
    waiter = _Waiter(store, _Deadline(idle_timeout, f"Job {job_id} sent no event"))
    cursor = _Cursor(job_id, after, waiter)
    with store.subscriptions.listen([store.channels["events"] + job_id], cursor.hear):
        while True:
            seq = cursor.seq
            try:
                events = await cursor.advance()
            except _LogChanged as change:
                raise change.error from None
            if events:
                yield events
            if cursor.seq != seq:  # An event that was skipped is a sign of life too.
                waiter.deadline.restart()
            if cursor.ended:
                return
            await (take_turn() if cursor.has_backlog else waiter.sleep())


async def as_ended(store: Store, ids: Iterable[str], timeout: float | None) -> AsyncGenerator[list[str], None]:
    """The ids of jobs as they end. One that has been deleted or has expired counts as ended."""
    prefix = store.channels["ended"]
    waiting = dict.fromkeys(ids)
    waiter = _Waiter(store, _Deadline(timeout, "Not every job ended"))
    heard_of: set[str] = set()

    def hear(channel: str, _message: bytes | None) -> None:
        heard_of.add(channel.removeprefix(prefix))
        waiter.news.notify()

    async def ended_among(ids: list[str]) -> list[str]:
        statuses = await waiter.patiently(lambda: read_statuses(store, ids))
        return [id for id, status in zip(ids, statuses, strict=True) if status in _ENDED]

    with store.subscriptions.listen([prefix + job_id for job_id in waiting], hear):
        next_poll = 0.0
        while True:
            due = [job_id for job_id in heard_of if job_id in waiting]
            heard_of.clear()
            if not due or time.monotonic() >= next_poll:
                due, next_poll = list(waiting), time.monotonic() + waiter.poll_interval
            if ended := await ended_among(due):
                for job_id in ended:
                    del waiting[job_id]
                yield ended
            if not waiting:
                return
            await waiter.sleep()


async def read_so_far(store: Store, job_id: str) -> tuple[str, list[Event]]:
    """A job's queue, and the events that it has now."""
    waiter = _Waiter(store, _Deadline(None, f"Job {job_id} could not be read"))
    while True:
        cursor = _Cursor(job_id, 0, waiter)
        events: list[Event] = []
        with suppress(_LogChanged):  # The job was retried between two pages, so read its new run.
            log = await cursor.turn_page()
            await cursor.catch_up(events.append)
            return log.queue.decode(), events


async def fetch_result(store: Store, job_id: str, timeout: float | None) -> Result:
    waiter = _Waiter(store, _Deadline(timeout, f"Job {job_id} did not end"))
    while True:
        with suppress(_LogChanged):  # The job was retried between two pages, so wait for its new run.
            if result := await _read_result(job_id, waiter):
                return result
        seconds = waiter.deadline.remaining()
        with suppress(TimeoutError):
            async with aclosing(as_ended(store, [job_id], seconds)) as ending:
                await anext(ending)


async def _read_result(job_id: str, waiter: _Waiter) -> Result | None:
    """None if the job has not ended."""
    cursor = _Cursor(job_id, 0, waiter)
    log = await cursor.turn_page(only_if_ended=True)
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
    return builder.build(layout.parse_queue_name(log.queue.decode())[0], asked)
