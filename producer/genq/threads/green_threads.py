"""Runs an event loop where gevent or eventlet has turned threads into greenlets.

All greenlets share one real thread. asyncio keeps its state for each real thread, so every greenlet would take our
loop for its own: Django would refuse to query, and no second loop could start.
"""

import asyncio
import inspect
import os
import selectors
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


def are_in_use() -> bool:
    return not inspect.isbuiltin(threading.get_ident)


class EventLoop(asyncio.SelectorEventLoop):
    """A greenlet survives a fork, unlike a thread. This loop leaves nothing running in the child."""

    def __init__(self) -> None:
        selector = selectors.DefaultSelector()
        select, pid = selector.select, os.getpid()

        def select_in_parent_only(timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
            ready = select(timeout)
            if os.getpid() != pid:  # The sockets are the parent's, and must not be read or closed.
                threading.Event().wait()
            return ready

        selector.select = select_in_parent_only  # type: ignore[method-assign]
        super().__init__(selector)

    def run_in_executor(self, executor: Executor | None, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """The default executor would keep idle greenlets, which fail noisily when a child exits."""
        single_use = ThreadPoolExecutor(max_workers=1)
        try:
            return super().run_in_executor(executor or single_use, func, *args)
        finally:
            single_use.shutdown(wait=False)


@dataclass
class _AsyncioState:
    """What asyncio keeps for each real thread."""

    running_loop: asyncio.AbstractEventLoop | None = None
    generator_hooks: tuple[Any, ...] = (None, None)

    def swap_with_thread(self) -> None:
        running_loop, generator_hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        asyncio._set_running_loop(self.running_loop)
        sys.set_asyncgen_hooks(*self.generator_hooks)
        self.running_loop, self.generator_hooks = running_loop, generator_hooks


class _SwitchTracer:
    """greenlet calls this at each switch from one greenlet to another."""

    def __init__(self, earlier_tracer: Callable[..., object] | None) -> None:
        # Each greenlet that runs a loop has an entry. While that greenlet waits, the entry holds its state.
        # While it runs, the entry holds the state of all the other greenlets.
        self.set_aside: dict[object, _AsyncioState] = {}
        self._earlier_tracer = earlier_tracer

    def __call__(self, event: str, origin_and_target: tuple[object, object]) -> None:
        for greenlet in origin_and_target:
            if state := self.set_aside.get(greenlet):
                state.swap_with_thread()
        if self._earlier_tracer:
            self._earlier_tracer(event, origin_and_target)


@contextmanager
def private_asyncio_state() -> Iterator[None]:
    """Within the block, this greenlet and the others do not see each other's event loops."""
    import greenlet

    tracer = greenlet.gettrace()
    if not isinstance(tracer, _SwitchTracer):
        tracer = _SwitchTracer(tracer)
        greenlet.settrace(tracer)
    current, state = greenlet.getcurrent(), _AsyncioState()
    tracer.set_aside[current] = state
    state.swap_with_thread()
    try:
        yield
    finally:
        del tracer.set_aside[current]
        state.swap_with_thread()
