"""The network between genq and Redis: it can be slow, go silent, or lead to another server."""

import asyncio
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from genq.threads.loop_thread import LoopThread


@dataclass(eq=False)
class _Route:
    """One connection through the proxy."""

    task: asyncio.Task
    has_subscribed: bool = False
    is_half_open: bool = False


class Proxy(ExitStack):
    """`target` is a `RedisServer`, or a port on this machine. With `tcp`, the proxy listens on a port too.

    Set `rate` to limit each direction of each connection to so many bytes a second.
    """

    def __init__(self, target, *, tcp=False, rate=None):
        super().__init__()
        self.rate = rate
        self.accepted = 0
        self._target = target
        self._routes = set()
        self._loop = LoopThread("proxy")
        if tcp:
            self._server = self._loop.run(asyncio.start_server(self._serve, "127.0.0.1", 0))
            self.port = self._server.sockets[0].getsockname()[1]
            self.url = f"redis://127.0.0.1:{self.port}"
        else:
            path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="genq-")), "proxy.sock")
            self._server = self._loop.run(asyncio.start_unix_server(self._serve, path))
            self.url = f"unix://{path}"
        self.callback(self._loop.thread.join)
        self.callback(lambda: self._loop.stop_after(self._close()))

    def move_to(self, target):
        """New connections go to `target`. Those that are open stay where they are, as when a DNS name moves."""
        self._target = target

    def go_half_open(self, only_subscriptions=False):
        """The connections that are open now pass nothing more, not even a hang-up. New ones work."""
        for route in self._routes.copy():
            if route.has_subscribed or not only_subscriptions:
                route.is_half_open = True

    async def _close(self):
        self._server.close()
        tasks = [route.task for route in self._routes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        route = _Route(asyncio.current_task())
        self._routes.add(route)
        self.accepted += 1
        with ExitStack() as stack, suppress(OSError, asyncio.CancelledError):
            stack.callback(self._routes.discard, route)
            stack.callback(to_client.close)
            from_redis, to_redis = await self._connect()
            stack.callback(to_redis.close)
            await asyncio.gather(self._pass(route, from_client, to_redis), self._pass(route, from_redis, to_client))

    def _connect(self):
        if isinstance(self._target, int):
            return asyncio.open_connection("127.0.0.1", self._target)
        return asyncio.open_unix_connection(self._target.socket)

    async def _pass(self, route, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not route.is_half_open:
                route.has_subscribed |= b"\r\nSUBSCRIBE\r\n" in data
                if self.rate:
                    await asyncio.sleep(len(data) / self.rate)
                writer.write(data)
                await writer.drain()
        if route.is_half_open:
            await asyncio.Event().wait()  # Until the proxy closes.
        writer.close()
