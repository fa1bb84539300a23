"""The client for ordinary programs: `AsyncClient`, run on a background thread. See it for what each call does."""

import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar, Unpack

from genq import following
from genq.async_client import AsyncClient, AsyncJob, find_endpoint, text_of
from genq.operations.submitting import RequestFields
from genq.threads import green_threads
from genq.threads.loop_thread import LoopThread
from genq_protocol import Event, QueueInfo, Request, Result, Status, WorkerInfo
from genq_protocol.store import Endpoint

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A handle on a job. It holds no state, and dropping it does nothing to the job."""

    id: str
    _client: "Client" = field(repr=False, compare=False)

    def status(self) -> Status:
        return self._run(AsyncJob.status)

    def stream(self, after: int = 0, *, idle_timeout: float | None = None) -> Generator[Event, None, None]:
        """Every event with a seq above `after`, up to the `end` event. Leaving early cancels nothing."""
        backend = self._client._backend()
        yield from backend.loop.flatten(following.stream_events(backend.client.store, self.id, after, idle_timeout))

    def text(self, *, idle_timeout: float | None = None) -> Generator[str, None, None]:
        """The answer from its start, piece by piece as it is written. Raises `JobFailed`."""
        yield from filter(None, map(text_of, self.stream(idle_timeout=idle_timeout)))

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to end. Raises `JobFailed`, or `TimeoutError`, which leaves the job running."""
        return self._run(lambda job: job.result(timeout))

    def cancel(self) -> bool:
        return self._run(AsyncJob.cancel)

    def delete(self) -> None:
        self._run(AsyncJob.delete)

    def retry(self) -> Self:
        self._run(AsyncJob.retry)
        return self

    def _run(self, call: Callable[[AsyncJob], Coroutine[Any, Any, T]]) -> T:
        return self._client._run(lambda client: call(client.handle(self.id)))


class _Context(NamedTuple):
    """The process, and under gevent the real thread, in which a backend can be used.

    A forked child has none of its parent's threads and must not share its sockets. A backend that is a greenlet runs
    only within the real thread that made it.
    """

    pid: int
    real_thread: int | None

    @classmethod
    def current(cls) -> Self:
        return cls(os.getpid(), threading.get_native_id() if green_threads.are_in_use() else None)


class _Backend:
    """The thread and connections that serve a client in one `_Context`."""

    def __init__(self, owner: "Client", client: AsyncClient) -> None:
        self.client = client
        self.loop = LoopThread("genq-client", socket_owner=client)
        self.stop = weakref.finalize(owner, self._stop, os.getpid())

    def _stop(self, pid: int) -> None:
        if pid == os.getpid():
            self.loop.stop_after(self.client.close())


class Client:
    """Safe to share between threads or greenlets, and to carry across a fork."""

    def __init__(self, redis_url: str | Endpoint | None = None, *, model: str | None = None) -> None:
        self._endpoint = find_endpoint(redis_url)
        self._model = model
        self._backends: dict[_Context, _Backend] = {}
        self._locks: dict[_Context, threading.Lock] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on running."""
        backend = self._backend()
        for each in list(self._backends.values()):
            each.stop()
        backend.loop.thread.join()

    def submit(self, prompt: str | Sequence[int] | None = None, **fields: Unpack[RequestFields]) -> Job:
        """Queue one job. The same `job_id` and request give the same job; another request is a `JobConflict`."""
        return Job(self._run(lambda client: client.submit(prompt, **fields)).id, self)

    def submit_many(self, requests: Iterable[Request]) -> list[Job]:
        listed = list(requests)  # A generator is the caller's code, and belongs on the caller's thread.
        return [Job(job.id, self) for job in self._run(lambda client: client.submit_many(listed))]

    def job(self, job_id: str) -> Job:
        return Job(self._run(lambda client: client.job(job_id)).id, self)

    def cancel(self, job_id: str) -> bool:
        return self._run(lambda client: client.cancel(job_id))

    def delete(self, job_id: str) -> None:
        self._run(lambda client: client.delete(job_id))

    def as_completed(self, jobs: Iterable[Job], timeout: float | None = None) -> Generator[Job, None, None]:
        backend = self._backend()
        by_id = {job.id: job for job in jobs}
        for job_id in backend.loop.flatten(following.as_ended(backend.client.store, by_id, timeout)):
            yield by_id[job_id]

    def jobs(self, group: str) -> list[Job]:
        return [Job(job.id, self) for job in self._run(lambda client: client.jobs(group))]

    def cancel_group(self, group: str) -> int:
        return self._run(lambda client: client.cancel_group(group))

    def delete_group(self, group: str) -> int:
        return self._run(lambda client: client.delete_group(group))

    def workers(self) -> list[WorkerInfo]:
        return self._run(AsyncClient.workers)

    def queues(self) -> list[QueueInfo]:
        return self._run(AsyncClient.queues)

    def _run(self, call: Callable[[AsyncClient], Coroutine[Any, Any, T]]) -> T:
        backend = self._backend()
        return backend.loop.run(call(backend.client))

    def _backend(self) -> _Backend:
        if (context := _Context.current()) not in self._backends:
            # One shared lock might have been held at a fork, or made before gevent patched locks.
            with self._locks.setdefault(context, threading.Lock()):
                if context not in self._backends:
                    self._backends[context] = _Backend(self, AsyncClient(self._endpoint, model=self._model))
        return self._backends[context]
