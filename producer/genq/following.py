"""Follows running jobs. Pub/sub is the fast path, and the log is the truth."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple, TypeVar

from genq.inspecting import not_found, read_statuses
from genq.outages import RETRY_DELAY, outlast
from genq_protocol import End, Event, JobConflict, JobFailed, RedisUnavailable, Result, Sampling
from genq_protocol.events import UnknownEvent, parse_event
from genq_protocol.store import Store, layout, records
from genq_protocol.store.bell import Bell

T = TypeVar("T")

_SHORTEST_CALL = 1.0  # Even `timeout=0` gives Redis this long to answer.
_POLL_INTERVAL = 0.5
_POLLS_PER_SECOND = 500  # For the whole client, however many jobs it follows.
_MOST_UNREAD = 256
_ENDED = ("finished", "failed", "cancelled", None)  # None is the status of a job that does not exist.


class StoredLog(NamedTuple):
    base: int
    ended: int
    entries: list[bytes]
    last_seq: int
    queue: bytes
    request: bytes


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
        self.news = Bell()

    @property
    def poll_interval(self) -> float:
        return max(_POLL_INTERVAL, len(self._store.subscriptions) / _POLLS_PER_SECOND)

    async def sleep(self) -> None:
        # What has already arrived is read even when the time is up.
        await self.news.wait(0 if self.news.rung else min(self.poll_interval, self.deadline.remaining()))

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

        return await outlast(self._store, in_time)

    async def read_log(self, job_id: str, first_seq: int) -> StoredLog:
        reply = await self.patiently(lambda: self._store.run("read", id=job_id, first=first_seq))
        if reply is None:
            raise not_found(job_id)
        return StoredLog(*reply)


class _Cursor:
    """A reader's place in one job's log."""

    def __init__(self, job_id: str, after: int, waiter: _Waiter) -> None:
        self.ended = False
        self._job_id = job_id
        self._seq = after
        self._last_entry: bytes | None = None
        self._waiter = waiter
        self._unread: list[bytes] = []
        self._may_have_missed = True

    def hear(self, _channel: str, entry: bytes | None) -> None:
        if entry is None or len(self._unread) == _MOST_UNREAD:  # A stalled reader catches up from the log.
            self._may_have_missed = True
        else:
            self._unread.append(entry)
        self._waiter.news.ring()

    async def advance(self) -> list[Event]:
        """The events that come next, if there are any yet."""
        heard, self._unread = self._unread, []
        if heard and not self._may_have_missed:
            events = self._accept(heard)
            if events:
                return events
        self._may_have_missed = False
        return await self._replay()

    def _accept(self, entries: list[bytes]) -> list[Event]:
        events: list[Event] = []
        for entry in entries:
            event = parse_event(entry)
            is_rewritten = event.seq == self._seq and self._last_entry not in (None, entry)
            if event.seq > self._seq + 1 or is_rewritten:
                self.hear("", None)
                break
            if event.seq > self._seq:
                if not isinstance(event, UnknownEvent):
                    events.append(event)
                self._seq, self._last_entry = event.seq, entry
                if isinstance(event, End):
                    self.ended = True
                    break
        return events

    async def _replay(self) -> list[Event]:
        log = await self._waiter.read_log(self._job_id, self._seq)
        if self._last_entry is None and self._seq in (0, log.base):
            self._seq = log.base
        elif log.base >= self._seq:
            raise JobConflict(f"Job {self._job_id} was retried while it was being read. Read it from the start.")
        elif log.last_seq < self._seq or (self._last_entry and log.entries[:1] != [self._last_entry]):
            raise JobFailed(
                "log_lost", f"Redis no longer holds the events read from job {self._job_id}, to seq {self._seq}."
            )
        events = self._accept(log.entries)
        self.ended |= bool(log.ended)
        return events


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
            if events := await cursor.advance():
                yield events
                waiter.deadline.restart()
            if cursor.ended:
                return
            await waiter.sleep()


async def as_ended(store: Store, ids: Iterable[str], timeout: float | None) -> AsyncGenerator[list[str], None]:
    """The ids of jobs as they end. One that has been deleted or has expired counts as ended."""
    prefix = store.channels["ended"]
    waiting = dict.fromkeys(ids)
    waiter = _Waiter(store, _Deadline(timeout, "Not every job ended"))
    heard_of: set[str] = set()

    def hear(channel: str, _message: bytes | None) -> None:
        heard_of.add(channel.removeprefix(prefix))
        waiter.news.ring()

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


async def fetch_result(store: Store, job_id: str, timeout: float | None) -> Result:
    waiter = _Waiter(store, _Deadline(timeout, f"Job {job_id} did not end"))
    while not (log := await waiter.read_log(job_id, 0)).ended:
        seconds = waiter.deadline.remaining()
        with suppress(TimeoutError):
            async with aclosing(as_ended(store, [job_id], seconds)) as ending:
                await anext(ending)
    events = [parse_event(entry) for entry in log.entries]
    asked = records.read_request(log.request).sampling if log.request else Sampling()
    return Result.from_log(events, layout.parse_queue_name(log.queue.decode())[0], asked)
