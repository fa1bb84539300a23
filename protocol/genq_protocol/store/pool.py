"""A few connections that all calls share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from redis import RedisError, ResponseError

from genq_protocol.store.connection import Connection, Silence
from genq_protocol.store.endpoint import Endpoint
from genq_protocol.store.failures import is_from_replica

Call = Callable[[Connection], Awaitable[Any]]

_SIZE = 4


class Pool:
    """What breaks one connection has usually broken its siblings, so they are all replaced together."""

    def __init__(self, endpoint: Endpoint, on_broken: Callable[[], None]) -> None:
        self._on_broken = on_broken
        self._idle = [Connection(endpoint) for _ in range(_SIZE)]
        self._free_connections = asyncio.Semaphore(_SIZE)
        self._trusted: set[Connection] = set()  # The connections that were opened since the last fault.
        self._outage: Exception | None = None  # Why a new connection failed, until some call succeeds.
        self.database = self._idle[0].database

    async def run(self, call: Call) -> Any:
        """Waits for a free connection with no time limit, since a long wait does not mean that Redis is down."""
        earlier_outage = self._outage
        async with self._free_connections:
            if self._outage and self._outage is not earlier_outage:
                # Another call found Redis down while this one waited. Waiting calls must not each take a timeout.
                raise self._outage.with_traceback(None)
            connection = self._take()
            try:
                reply = await self._run_on(connection, call)
            finally:
                if connection not in self._trusted:
                    await connection.close()
                self._idle.append(connection)
        self._outage = None
        return reply

    async def drop_connections(self) -> None:
        """Close the idle ones now, and the others when their calls end."""
        self._trusted.clear()
        for connection in list(self._idle):
            await connection.close()

    def _take(self) -> Connection:
        """Open connections are used in rotation, so that one which leads to a demoted primary is soon noticed."""
        connection = next((each for each in self._idle if each.is_open), self._idle[0])
        self._idle.remove(connection)
        return connection

    async def _run_on(self, connection: Connection, call: Call) -> Any:
        if connection.is_open and await connection.was_hung_up():
            await self._discard(connection)
        if connection.is_open:
            try:
                return await self._attempt(connection, call)
            except RedisError as error:
                # After a failover, the address may already lead to the new primary.
                if not is_from_replica(error):
                    raise
        await self._open(connection)
        try:
            return await self._attempt(connection, call)
        except RedisError as error:
            if isinstance(error, Silence) or is_from_replica(error):
                self._outage = error
            raise

    async def _open(self, connection: Connection) -> None:
        try:
            await connection.open()
        except (RedisError, OSError) as error:
            self._outage = error
            raise
        self._trusted.add(connection)

    async def _attempt(self, connection: Connection, call: Call) -> Any:
        try:
            return await call(connection)
        except (RedisError, OSError) as error:
            if is_from_replica(error) or not isinstance(error, ResponseError):
                await self._discard(connection)
            raise

    async def _discard(self, connection: Connection) -> None:
        await connection.close()
        if connection in self._trusted:  # Otherwise its siblings have been replaced already.
            await self.drop_connections()
            self._on_broken()
