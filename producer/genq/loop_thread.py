"""An event loop on a background thread, for code that is not async."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from genq_protocol import RedisUnavailable

T = TypeVar("T")


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()
        self._stopping = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._stopping:
                coroutine.close()
                raise RedisUnavailable("The client is closed.")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.start(coroutine)
        try:
            return future.result()
        except CancelledError:
            raise RedisUnavailable("The client is closed.") from None
        finally:
            future.cancel()  # After a Ctrl-C, nobody is waiting any more.

    def flatten(self, batches: AsyncGenerator[list[T], None]) -> Generator[T, None, None]:
        """Crossing threads is slow, so items come over in batches. The loop closes an abandoned generator."""

        async def next_batch() -> list[T] | None:
            return await anext(batches, None)

        while (batch := self.run(next_batch())) is not None:
            yield from batch

    def stop_after(self, last: Coroutine[Any, Any, None]) -> None:
        """Run one last coroutine, then cancel the rest and end the thread. Does not wait."""
        with self._lock:
            self.start(last).add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
            self._stopping = True

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
