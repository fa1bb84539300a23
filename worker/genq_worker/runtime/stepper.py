"""Steps the engine on a thread of its own, so that it never waits for Redis and a long step loses no lease."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from genq_engine.interface import Backend
from genq_worker.runtime.watchdog import Watchdog

# While Redis takes no reports, what the engine writes piles up here. After this many steps, the engine waits.
MOST_UNREPORTED_STEPS = 256
# Steps that are quicker than this share a report. A report takes CPU from the engine, and no reader notices the wait.
REPORT_INTERVAL = 0.025
_FEW_JOBS = 16  # With no more than these, a first token or an ending is reported at once.

Callback = Callable[[], None]


class Stepper:
    def __init__(self, engine: Backend, watchdog: Watchdog) -> None:
        self.steps = 0
        self.is_stepping = False
        self.device_error: Exception | None = None
        self._reported_steps = 0
        self._engine = engine
        self._report_due = 0.0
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

    def fail(self, error: Exception) -> None:
        """Stop for good if it is the device that failed. Any other error is raised."""
        if not self._engine.is_device_error(error):
            raise error
        self.device_error = error
        self.stop()

    async def run(self, collect: Callback, report: Callback) -> None:
        """`collect` takes the engine's updates, and `report` also has them sent to Redis. Both run on the loop.

        Returns once stopped, after the step in progress. Raises what a step raised, unless the device failed.
        """
        # Not the loop's own executor: closing the loop would wait for a step that is stuck.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "genq-engine")
        try:
            await loop.run_in_executor(thread, self._step_until_stopped, loop, collect, report)
        except RuntimeError as error:
            self.fail(error)
        finally:
            self.stop()
            thread.shutdown(wait=False)

    def _step_until_stopped(self, loop: asyncio.AbstractEventLoop, collect: Callback, report: Callback) -> None:
        while not self._stopping:
            if self._engine.busy and self.steps - self._reported_steps < MOST_UNREPORTED_STEPS:
                self.is_stepping = True
                with self._watchdog.watching("A step of the engine"):
                    self._engine.step()
                self.steps += 1
                self.is_stepping = False
                self._pass_on(loop, collect, report)
            else:
                self._has_work.wait()
                self._has_work.clear()

    def _pass_on(self, loop: asyncio.AbstractEventLoop, collect: Callback, report: Callback) -> None:
        now = time.monotonic()
        milestone = self._engine.has_milestone
        if now >= self._report_due or (milestone and self._engine.stats().jobs <= _FEW_JOBS):
            self._report_due = now + REPORT_INTERVAL
            loop.call_soon_threadsafe(report)
        elif milestone:  # A job has ended or prefilled, which may have made room for a claim.
            loop.call_soon_threadsafe(collect)
