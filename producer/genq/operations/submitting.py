"""Puts requests on their queues."""

import asyncio
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from genq.operations.inspecting import list_workers
from genq_protocol import JobConflict, Message, Priority, RedisUnavailable, Request, Sampling
from genq_protocol.errors import RedisRefused
from genq_protocol.request import ReasoningEffort
from genq_protocol.store import Store, layout, records
from genq_protocol.store.retries import Outage, retry

# Redis serves nobody else while a script runs, so one call carries only so much.
_BATCH_JOBS = 200
_BATCH_BYTES = 4 * 2**20

SUBMIT_PATIENCE = 15.0


class NoWorkerWarning(UserWarning):
    """A job was queued for a model that no live worker serves. It runs when one starts."""


class RequestFields(TypedDict, total=False):
    """The keywords of `submit`: the fields of `Request`."""

    messages: Sequence[Message | Mapping[str, Any]] | None
    sampling: Sampling | Mapping[str, Any]
    think: bool | None
    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    model: str | None
    priority: Priority
    job_id: str | None
    group: str | None
    timeout: float | None
    queue_timeout: float | None
    result_ttl: float
    cache_scope: str | None


class _NewJob(NamedTuple):
    id: str
    data: bytes
    fields: dict[str, str]
    is_named: bool  # Whether the caller chose the id. A random id cannot conflict with another.


class Submitter:
    def __init__(self, store: Store, default_model: str | None) -> None:
        self._store = store
        self._default_model = default_model
        self._warned_of: set[str] = set()

    async def submit(self, requests: Iterable[Request | dict[str, Any]], in_thread: bool = False) -> list[str]:
        """`in_thread` is for large requests, which would stall the loop while they are checked and compressed."""
        jobs = []
        for request in requests:
            jobs.append(await asyncio.to_thread(self._encode, request) if in_thread else self._encode(request))
            if len(jobs) % _BATCH_JOBS == 0:
                await asyncio.sleep(0)  # Let this client's streams run meanwhile.
        digests: dict[str, str] = {}
        for job in jobs:
            digest = job.fields["genq_digest"]
            if digests.setdefault(job.id, digest) != digest:
                raise JobConflict(f"Two different requests have the job id {job.id}.")

        batches = list(_in_batches(jobs))
        # Nothing may be queued if any id conflicts, so the later batches are checked before the first is sent.
        for named in _in_batches([job for batch in batches[1:] for job in batch if job.is_named]):
            await self._send(named, check_only=True)
        unserved: set[str] = set()
        queued: list[str] = []
        for batch in batches:
            try:
                unserved.update(await self._send(batch))
            except RedisUnavailable as error:
                raise _with_ids(error, queued, [job.id for job in batch], len(jobs)) from None
            queued += (job.id for job in batch)
        with suppress(RedisUnavailable):  # The jobs are queued, so the caller must get their ids.
            await self._warn(unserved - self._warned_of)
        return queued

    def _encode(self, given: Request | dict[str, Any]) -> _NewJob:
        request = Request.model_validate(given)
        model = request.model or self._default_model
        if not model or not isinstance(model, str):
            raise ValueError("model: give a name to the client or the request, or set GENQ_MODEL")
        job_id = request.job_id or uuid.uuid4().hex
        fields = records.job_fields(job_id, model, request)
        data = fields.pop("data")
        as_text = {name: str(value) for name, value in fields.items()}
        return _NewJob(job_id, data, as_text, is_named=bool(request.job_id))

    async def _send(self, batch: list[_NewJob], check_only: bool = False) -> list[str]:
        """Returns the models that nobody serves."""
        taken, unserved = await self._run_script(
            *(job.data for job in batch if not check_only),
            jobs=[{"id": job.id, "fields": job.fields} for job in batch],
            check_only=check_only,
        )
        if taken:
            raise JobConflict(f"The job id {taken.decode()} already belongs to a different request.")
        return [layout.parse_queue_name(queue.decode())[0] for queue in unserved]

    async def _run_script(self, *blobs: bytes, **arguments: Any) -> Any:
        """A call whose reply was lost may have run. Its jobs keep their ids, so a retry makes no duplicates."""
        return await retry(lambda: self._store.run("submit", *blobs, **arguments), self._gives_up, first_delay=0)

    def _gives_up(self, outage: Outage) -> bool:
        if isinstance(outage.error, RedisRefused):
            if (
                outage.failures > 1
            ):  # `RedisRefused` would say that nothing was queued, but an earlier try may have run.
                raise RedisUnavailable(str(outage.error)) from None
            return True
        if self._store.closed:
            return True
        if not self._store.ever_reached:  # The URL is probably wrong, so one retry is enough.
            return outage.failures > 1
        return outage.seconds >= SUBMIT_PATIENCE

    async def _warn(self, models: set[str]) -> None:
        if not models:
            return
        self._warned_of |= models
        served = sorted({worker.model for worker in await list_workers(self._store)})
        others = f"Workers serve {', '.join(map(repr, served))}." if served else "No worker is running."
        for model in sorted(models.difference(served)):  # A worker may have started since the submit.
            message = f"No worker serves the model {model!r}, so its jobs wait until one does. {others}"
            # The caller's line may be on another thread's stack, so none is named.
            warnings.warn_explicit(message, NoWorkerWarning, "genq", 0)


def _with_ids(error: RedisUnavailable, queued: list[str], in_doubt: list[str], total: int) -> RedisUnavailable:
    if queued:
        error = type(error)(f"{error} The first {len(queued)} of the {total} jobs were queued: see job_ids.")
    error.job_ids = queued if isinstance(error, RedisRefused) else queued + in_doubt
    return error


def _in_batches(jobs: list[_NewJob]) -> Iterator[list[_NewJob]]:
    start = size = 0
    for end, job in enumerate(jobs, 1):
        size += len(job.data)
        if end - start == _BATCH_JOBS or size >= _BATCH_BYTES or end == len(jobs):
            yield jobs[start:end]
            start = end
            size = 0
