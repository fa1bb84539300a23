"""Runs the Lua scripts over a few shared connections."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from redis import RedisError
from rq.utils import now, utcformat

from genq_protocol.errors import RedisUnavailable
from genq_protocol.store import layout, scripts
from genq_protocol.store.endpoint import Endpoint
from genq_protocol.store.failures import explain
from genq_protocol.store.pool import Call, Pool
from genq_protocol.store.sharing import SHARED_SCRIPTS, SharedRun
from genq_protocol.store.subscriptions import Subscriptions

_as_json = json.JSONEncoder(separators=(",", ":")).encode


class Store:
    """Belongs to one event loop. It connects on first use."""

    def __init__(self, endpoint: Endpoint, timeout: float | None = None) -> None:
        """`timeout` is the seconds of silence after which a call fails, in place of the URL's."""
        if timeout:
            endpoint = replace(endpoint, timeout=timeout, connect_timeout=timeout)
        self._pool = Pool(endpoint, on_broken=self._resubscribe)
        self.subscriptions = Subscriptions(endpoint, on_silence=self._pool.drop_connections)
        self.label = endpoint.label
        self.channels = layout.channels(self._pool.database)
        self.ever_reached = False
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sources: dict[str, str] = {}
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._latest_runs = WeakValueDictionary[str, SharedRun]()  # By script.

    async def run(self, script: str, *blobs: bytes, **arguments: Any) -> Any:
        """Run lua/<script>.lua, which sees `arguments` as `call` and `blobs` from ARGV[2] on.

        sharing.py describes the scripts that serve several callers at once.
        """
        self._check_usable()
        if script not in self._sources:
            self._sources[script] = scripts.source(script, self.channels)
        if script in SHARED_SCRIPTS:
            return await self._run_shared(script, _as_json(arguments), blobs)
        call = _as_json(arguments | {"stamp": _stamp()})
        source = self._sources[script]
        return await self._reply_to(self._start(lambda connection: connection.run_script(source, [call, *blobs])))

    async def run_command(self, *command: str | bytes) -> Any:
        """For a value so large that passing it through a script would stall Redis."""
        self._check_usable()
        return await self._reply_to(self._start(lambda connection: connection.run_command(command)))

    async def close(self) -> None:
        self.closed = True
        await self.subscriptions.close()
        await asyncio.gather(*self._in_flight, return_exceptions=True)
        await self._pool.drop_connections()
        await asyncio.sleep(0)  # The loop closes the sockets on its next iteration.

    def _check_usable(self) -> None:
        if self.closed:
            raise RedisUnavailable("The client is closed.")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("An AsyncClient works in one event loop only. Make a new one in this loop.")

    async def _run_shared(self, script: str, arguments: str, blobs: Sequence[bytes]) -> Any:
        run = self._latest_runs.get(script)
        if not (run and run.has_room_for(arguments, blobs)):
            run = self._latest_runs[script] = self._start_shared(script)
        index = run.join(arguments, blobs)
        replies = await self._reply_to(run.task)
        if index >= len(replies):  # The script stopped before this caller, which now gets a run to itself.
            self._check_usable()
            run = self._start_shared(script)
            index = run.join(arguments, blobs)
            replies = await self._reply_to(run.task)
        if isinstance(replies[index], RedisError):
            raise explain(replies[index], self.label, self.ever_reached)
        return replies[index]

    def _start_shared(self, script: str) -> SharedRun:
        source = self._sources[script]
        return SharedRun(lambda run: self._start(lambda connection: connection.run_script(source, run.seal(_stamp()))))

    def _start(self, call: Call) -> asyncio.Task[Any]:
        command = asyncio.create_task(self._pool.run(call))
        self._in_flight.add(command)
        command.add_done_callback(self._settled)
        return command

    async def _reply_to(self, command: asyncio.Task[Any]) -> Any:
        """The command runs on if its caller is cancelled. So its connection stays usable, or is found to be dead."""
        try:
            reply = await asyncio.shield(command)
        except (RedisError, OSError) as error:
            raise explain(error, self.label, self.ever_reached) from None
        self.ever_reached = True
        return reply

    def _resubscribe(self) -> None:
        self.subscriptions.reconnect()

    def _settled(self, command: asyncio.Task[Any]) -> None:
        self._in_flight.discard(command)
        if not command.cancelled():
            command.exception()  # Its caller may have gone, and asyncio logs an error that nobody has read.


def _stamp() -> str:
    return utcformat(now())
