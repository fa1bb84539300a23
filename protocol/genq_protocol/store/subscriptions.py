"""One pub/sub connection, shared by any number of listeners."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from redis import RedisError

from genq_protocol.store import layout
from genq_protocol.store.connection import Connection, Silence
from genq_protocol.store.endpoint import Endpoint
from genq_protocol.store.wakeup import Wakeup

# Called with a channel and a message. None means "you are now subscribed, and may have missed something".
Listener = Callable[[str, bytes | None], None]

_RECONNECT_DELAY = 0.25
_PING_INTERVAL = 1.0


class Subscriptions:
    """Pub/sub only cuts latency. It can lose messages, so every listener also polls."""

    def __init__(self, endpoint: Endpoint, on_silence: Callable[[], Awaitable[None]]) -> None:
        self._connection = Connection(endpoint)
        self._longest_silence = _PING_INTERVAL + endpoint.timeout
        self._on_silence = on_silence
        self._listeners: dict[str, set[Listener]] = {}
        self._changed: set[str] = set()
        self._has_changes = Wakeup()
        self._should_hang_up = asyncio.Event()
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

    def reconnect(self) -> None:
        """Replace the connection, which may lead to a server that is no longer the primary."""
        self._connection.abort()
        self._should_hang_up.set()

    async def close(self) -> None:
        self._closed = True
        self.reconnect()  # It hangs up, and makes no new connection now that it is closed.
        if self._task:
            await self._task
        for name in list(self._listeners):
            self._deliver(name, None)

    def _note_change(self, channels: Iterable[str]) -> None:
        self._changed.update(channels)
        self._has_changes.notify()

    def _deliver(self, channel: str, message: bytes | None) -> None:
        for listener in self._listeners.get(channel, ()):
            listener(channel, message)

    async def _stay_connected(self) -> None:
        while not self._closed:
            self._should_hang_up.clear()
            try:
                await _until_first_ends(self._serve(), self._should_hang_up.wait())
            except Silence:
                await self._on_silence()
            except (RedisError, OSError):
                pass
            except Exception as error:  # One listener's bug must not end everyone's subscriptions.
                asyncio.get_running_loop().call_exception_handler({"message": "A listener failed", "exception": error})
            finally:
                await self._connection.close()
            await asyncio.sleep(0 if self._closed else _RECONNECT_DELAY)

    async def _serve(self) -> None:
        await self._connection.open()
        async with self._connection.fail_on_silence(self._longest_silence):
            # A replica accepts subscriptions, but it refuses this write, which changes nothing.
            await self._connection.call("DEL", layout.KEYS["nothing"])
            self._note_change(self._listeners)
            await _until_first_ends(self._send_changes(), self._receive())

    async def _send_changes(self) -> None:
        while True:
            await self._has_changes.wait(_PING_INTERVAL)
            changed, self._changed = self._changed, set()
            wanted = {name for name in changed if name in self._listeners}
            if wanted:
                await self._connection.send("SUBSCRIBE", *wanted)
            if changed - wanted:
                await self._connection.send("UNSUBSCRIBE", *(changed - wanted))
            if not changed:  # Without replies, a quiet connection would look the same as a dead one.
                await self._connection.send("PING")

    async def _receive(self) -> None:
        while True:
            match await self._connection.receive():
                case [b"message", channel, message]:
                    self._deliver(channel.decode(), message)
                case [b"subscribe", channel, _]:
                    self._deliver(channel.decode(), None)


async def _until_first_ends(*awaitables: Awaitable[object]) -> None:
    """Run them together. The first to end stops the others, and its error is raised."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()
