"""One pub/sub connection, shared by any number of listeners."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

# Called with a channel and a message. None means "you are now subscribed, and may have missed something".
Listener = Callable[[str, bytes | None], None]

_RECONNECT_DELAY = 0.25


class Subscriptions:
    """Pub/sub only hurries things along: it loses messages, so every listener also polls."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._listeners: dict[str, set[Listener]] = {}
        self._changed: set[str] = set()
        self._has_changes = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._listeners)

    @contextmanager
    def listen(self, channels: Iterable[str], listener: Listener) -> Iterator[None]:
        names = set(channels)
        for name in names:
            self._listeners.setdefault(name, set()).add(listener)
        self._note_change(names)
        if self._task is None and not self._closed:
            self._task = asyncio.create_task(self._stay_connected(), name="genq-subscriptions")
        try:
            yield
        finally:
            for name in names:
                self._listeners[name].discard(listener)
            unheard = {name for name in names if not self._listeners[name]}
            for name in unheard:
                del self._listeners[name]
            self._note_change(unheard)

    async def close(self) -> None:
        self._closed = True
        self._has_changes.set()
        if self._task:
            await self._task
        for name in list(self._listeners):
            self._deliver(name, None)

    def _note_change(self, channels: Iterable[str]) -> None:
        self._changed.update(channels)
        self._has_changes.set()

    def _deliver(self, channel: str, message: bytes | None) -> None:
        for listener in self._listeners.get(channel, ()):
            listener(channel, message)

    async def _stay_connected(self) -> None:
        while not self._closed:
            with suppress(RedisError, OSError):
                async with self._redis.pubsub() as pubsub:
                    await self._serve(pubsub)
            await asyncio.sleep(0 if self._closed else _RECONNECT_DELAY)

    async def _serve(self, pubsub: PubSub) -> None:
        await pubsub.connect()
        self._note_change(self._listeners)
        halves = [asyncio.create_task(half(pubsub)) for half in (self._send_changes, self._receive)]
        try:
            await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _stop(halves)

    async def _send_changes(self, pubsub: PubSub) -> None:
        while await self._has_changes.wait() and not self._closed:
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            wanted = {name for name in changed if name in self._listeners}
            if wanted:
                await pubsub.subscribe(*wanted)
            if changed - wanted:
                await pubsub.unsubscribe(*(changed - wanted))

    async def _receive(self, pubsub: PubSub) -> None:
        while True:
            message = await pubsub.get_message(timeout=None)
            if message and message["type"] in ("message", "subscribe"):
                data = message["data"] if message["type"] == "message" else None
                self._deliver(message["channel"].decode(), data)


async def _stop(tasks: list[asyncio.Task[None]]) -> None:
    stopped = asyncio.gather(*tasks, return_exceptions=True)
    while not stopped.done():  # redis-py can swallow a cancellation.
        for task in tasks:
            task.cancel()
        await asyncio.wait([stopped], timeout=0.05)
