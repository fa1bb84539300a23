"""Steps the engine on a thread of its own, so that it never waits for Redis and a long step loses no lease."""

import asyncio
import threading
from collections.abc import Callable

from genq_engine import Engine


class Stepper:
    def __init__(self, engine: Engine, after_step: Callable[[], None]) -> None:
        self._engine = engine
        self._after_step = after_step
        self._has_work = threading.Event()
        self._stopping = False

    def wake(self) -> None:
        self._has_work.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    async def run(self) -> None:
        """Returns once stopped, after the step in progress. Raises whatever a step raised."""
        try:
            await asyncio.to_thread(self._step_until_stopped, asyncio.get_running_loop())
        finally:
            self.stop()

    def _step_until_stopped(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping:
            if self._engine.busy:
                self._engine.step()
                loop.call_soon_threadsafe(self._after_step)
            else:
                self._has_work.wait()
                self._has_work.clear()
