"""A queue, a worker and a client in one process, with no server to run."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from genq import Client
from genq.threads.loop_thread import LoopThread
from genq_worker.observe.logs import make_logger
from genq_worker.redis.private_server import private_redis
from genq_worker.runtime.loading import load_engine
from genq_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from genq_worker.service import Worker


@contextmanager
def embedded(model: str, **engine_settings: Any) -> Iterator[Client]:
    """Yield a client of a private queue and worker. Its jobs and results last until the block ends.

    The keywords are those of `genq_engine.EngineSettings`, such as `dtype` and `max_jobs`.
    """
    engine = load_engine(str(model), **engine_settings)
    from genq_worker.service import Worker

    settings = WorkerSettings(model=str(model), grace=0)
    with private_redis() as endpoint, Client(endpoint, model=settings.model) as client:
        worker = Worker(engine, endpoint, settings, make_logger(logging.WARNING))
        # No other worker will come, so if this one fails, whoever waits for a job must be told.
        with in_background(worker, when_stopped=client.close):
            yield client


@contextmanager
def in_background(worker: "Worker", when_stopped: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Run a worker on a thread for the length of the block, and raise at its end if the worker failed."""

    async def request_stop() -> None:
        worker.request_stop()

    loop = LoopThread("genq-worker")
    serving = loop.start(worker.run())
    serving.add_done_callback(lambda _: when_stopped())
    try:
        ready: Future[Any] = loop.start(worker.ready.wait())
        wait([serving, ready], return_when=FIRST_COMPLETED)
        yield
    finally:
        loop.run(request_stop())
        wait([serving])
        loop.stop_after(asyncio.sleep(0))
        loop.thread.join()
        serving.result()
