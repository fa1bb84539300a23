"""Knows which models exist."""

import asyncio

from genq.openai_api import ApiError
from genq.operations import inspecting
from genq_protocol.store import Store


class Catalog:
    """Calls that arrive together share one lookup in Redis.

    Nothing is cached, so during an outage a call is refused at once, before it tries to queue its jobs.
    """

    def __init__(self, store: Store, configured: set[str]) -> None:
        self._store = store
        self._configured = configured
        self._lookup: asyncio.Task[set[str]] | None = None

    async def names(self) -> list[str]:
        """Raises `RedisUnavailable`."""
        return sorted(await self._look_up())

    async def check(self, name: str) -> None:
        """Raises a 404 unless the model exists."""
        if name in await self._look_up():
            return
        # That lookup may have begun before this call, and before the model's first worker.
        if name not in (models := await self.names()):
            known = f"The models are {', '.join(map(repr, models))}." if models else "No worker has served one yet."
            raise ApiError(404, f"The model {name!r} does not exist. {known}", code="model_not_found", param="model")

    async def _look_up(self) -> set[str]:
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.create_task(inspecting.served_models(self._store))
        return self._configured | await asyncio.shield(self._lookup)  # A caller that leaves must not cancel it.
