"""Steps the engine on a thread of its own, so that it never waits for Redis and a long step loses no lease."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from genq_engine import Engine
from genq_worker.watchdog import Watchdog

# While Redis takes no reports, what the engine writes piles up here. After so many steps, it waits.
MOST_UNREPORTED_STEPS = 256


class Stepper:
    def __init__(self, engine: Engine, after_step: Callable[[], None], watchdog: Watchdog) -> None:
        self.steps = 0
        self.is_stepping = False
        self._reported_steps = 0
        self._engine = engine
        self._after_step = after_step
        self._watchdog = watchdog
        self._has_work = threading.Event()
        self._stopping = False

    def wake(self) -> None:
        self._has_work.set()

    def note_reported(self, steps: int) -> None:
        self._reported_steps = steps
        self.wake()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    async def run(self) -> None:
        """Returns once stopped, after the step in progress. Raises whatever a step raised."""
        # Not the loop's own executor: closing the loop would wait for a step that is stuck.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "genq-engine")
        try:
            await loop.run_in_executor(thread, self._step_until_stopped, loop)
        finally:
            self.stop()
            thread.shutdown(wait=False)

    def _step_until_stopped(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping:
            if self._engine.busy and self.steps - self._reported_steps < MOST_UNREPORTED_STEPS:
                self.is_stepping = True
                with self._watchdog.watching("A step of the engine"):
                    self._engine.step()
                self.steps, self.is_stepping = self.steps + 1, False
                loop.call_soon_threadsafe(self._after_step)
            else:
                self._has_work.wait()
                self._has_work.clear()
