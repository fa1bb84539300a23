"""An event loop on a background thread, for code that is not async.

anyio's blocking portal does the same job, but each call costs more, and it allows for neither gevent nor a fork.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import nullcontext
from typing import Any, TypeVar

from genq.threads import green_threads
from genq_protocol import RedisUnavailable

T = TypeVar("T")


class LoopThread:
    def __init__(self, name: str, socket_owner: object = None) -> None:
        """`socket_owner` is kept alive until the thread ends. In a forked child it is never released.

        Otherwise the child's garbage collector would close its sockets, which would also remove them from the selector
        that the child shares with its parent.
        """
        self._socket_owner = socket_owner
        self._is_green = green_threads.are_in_use()
        self._loop = green_threads.EventLoop() if self._is_green else asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._stopping = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:  # The loop does not run here, so the caller would wait for ever.
            coroutine.close()
            raise RuntimeError("A stream that was begun before a fork cannot go on after it. Begin it again.")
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
        with (
            green_threads.private_asyncio_state() if self._is_green else nullcontext(),
            asyncio.Runner(loop_factory=lambda: self._loop) as runner,
        ):
            runner.get_loop().run_forever()
