"""Reads one job's events once and in order, from pub/sub when it can and from the log when it must."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from genq.following.parsing import parse_gently
from genq.following.waiting import Waiter
from genq.operations.inspecting import not_found
from genq.pacing import SLICE_BYTES, wait_for_next_slice
from genq_protocol import End, Event, GenqError, JobConflict, JobFailed
from genq_protocol.events import LogEntry, UnknownEvent
from genq_protocol.result import end_is_lost

_MOST_UNREAD = 256
_MOST_UNREAD_BYTES = 2**18
# A mark is the start of an entry. It includes the entry's time, so it differs from that of any entry that replaces it.
_MARK_BYTES = 1024


class StoredLog(NamedTuple):
    """One page of a job's log. read.lua describes the fields."""

    base: int
    ended: int
    entries: list[bytes]
    last_seq: int
    queue: bytes
    request: bytes
    mark: bytes


class LogChanged(Exception):
    """The log no longer continues from what a cursor has read. A reader that cannot start again raises `error`."""

    def __init__(self, error: GenqError) -> None:
        self.error = error


class Cursor:
    """A reader's place in one job's log. It holds about a page of the log at most, however long that is."""

    def __init__(self, job_id: str, after: int, waiter: Waiter) -> None:
        self.seq = after
        self.ended = False
        self._job_id = job_id
        self._waiter = waiter
        self._mark: bytes | None = None  # The mark of the entry at `seq`, once this cursor has read one.
        self._stored: deque[bytes] = deque()  # The rest of the last page.
        self._received: deque[bytes] = deque()  # Entries from pub/sub that have not been read yet.
        self._received_bytes = 0
        self._has_next_page = False
        self._may_have_missed = True

    @property
    def has_backlog(self) -> bool:
        """Whether there is more to read without waiting for the job."""
        return bool(self._stored or self._received or self._has_next_page)

    def on_message(self, _channel: str, entry: bytes | None) -> None:
        is_full = len(self._received) == _MOST_UNREAD or self._received_bytes >= _MOST_UNREAD_BYTES
        if entry is None or is_full:
            self._may_have_missed = True
        elif not self._may_have_missed:
            self._received.append(entry)
            self._received_bytes += len(entry)
        self._waiter.news.notify()

    async def advance(self) -> list[Event]:
        """Some of the events that come next, if there are any yet."""
        if not self._stored:
            self._waiter.news.clear()  # Otherwise news that is read here would cause a needless look at the log.
            if self._received and not (self._may_have_missed or self._has_next_page):
                seq = self.seq
                events = await self._take_received()
                if self.seq != seq:
                    return events
            await self.load_page()
        return await self._take_stored()

    async def catch_up(self, take: Callable[[Event], None]) -> None:
        """Give `take` each event that the log holds so far."""
        while True:
            for event in await self.advance():
                take(event)
            if self.ended or not self.has_backlog:
                return
            await wait_for_next_slice()

    async def load_page(self, only_if_ended: bool = False) -> StoredLog:
        self._may_have_missed = False
        self._received.clear()  # Whatever has been published is in the log.
        self._received_bytes = 0
        page = await self._read_page(only_if_ended)
        is_at_start = self._mark is None and self.seq in (0, page.base)
        if is_at_start:
            self.seq = page.base
        else:
            self._check_continuity(page)
        if page.ended and page.last_seq == self.seq:
            if is_at_start or self._mark:  # Otherwise the caller has had the end event already.
                raise end_is_lost()
            self.ended = True
        self._stored.extend(page.entries)
        # The log of an ended job goes on until its end event.
        self._has_next_page = bool(page.ended) or self.seq + len(page.entries) < page.last_seq
        return page._replace(entries=[])

    async def _read_page(self, only_if_ended: bool) -> StoredLog:
        arguments = {"first": self.seq + 1, "mark_bytes": _MARK_BYTES, "only_if_ended": only_if_ended}
        reply = await self._waiter.with_retries(lambda: self._waiter.store.run("read", id=self._job_id, **arguments))
        if reply is None:
            raise not_found(self._job_id)
        return StoredLog(*reply)

    def _check_continuity(self, page: StoredLog) -> None:
        if page.base >= self.seq:
            message = f"Job {self._job_id} was retried while it was being read. Read it from the start."
            raise LogChanged(JobConflict(message))
        if page.last_seq < self.seq or self._mark not in (None, page.mark):
            message = f"Redis no longer holds the events read from job {self._job_id}, to seq {self.seq}."
            raise LogChanged(JobFailed("log_lost", message))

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

    async def _take_received(self) -> list[Event]:
        """Reads entries from pub/sub. After a gap or a damaged entry, the next `advance` reads the log instead."""
        events: list[Event] = []
        for entry in _first_slice(self._received):
            self._received.popleft()
            self._received_bytes -= len(entry)
            if entry[:_MARK_BYTES] == self._mark:
                continue
            try:
                event = await parse_gently(entry)
            except JobFailed:
                event = None
            if event and event.seq < self.seq:  # It was in a page too.
                continue
            if not event or event.seq != self.seq + 1:
                self.on_message("", None)
                break
            self._accept(entry, event, events)
            if self.ended:
                break
        return events

    def _accept(self, entry: bytes, event: LogEntry, events: list[Event]) -> None:
        self.seq = event.seq
        self._mark = entry[:_MARK_BYTES]
        self.ended = isinstance(event, End)
        if not isinstance(event, UnknownEvent):
            events.append(event)


def _first_slice(entries: deque[bytes]) -> list[bytes]:
    """The first entries, up to `SLICE_BYTES` in all. The first is included however large it is."""
    taken: list[bytes] = []
    size = 0
    for entry in entries:
        size += len(entry)
        if taken and size > SLICE_BYTES:
            break
        taken.append(entry)
    return taken
