"""Looks at jobs, groups, queues and workers."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from genq_protocol import PRIORITIES, JobNotFound, QueueInfo, Status, WorkerInfo
from genq_protocol.request import JOB_ID
from genq_protocol.store import Store, layout

_IDS_PER_CALL = 200
_STATUSES: dict[bytes, Status] = {
    b"scheduled": "scheduled",
    b"deferred": "scheduled",
    b"started": "running",
    b"finished": "finished",
    b"canceled": "cancelled",
    b"failed": "failed",
}


def not_found(job_id: str) -> JobNotFound:
    return JobNotFound(
        f"There is no job {job_id!r}: it was never submitted, was deleted, has expired, or Redis lost it."
    )


def checked_id(job_id: str) -> str:
    if not isinstance(job_id, str):
        raise ValueError(f"job_id: give the id as a string, such as job.id, not a {type(job_id).__name__}")
    if not re.fullmatch(JOB_ID, job_id):
        raise not_found(job_id)
    return job_id


def parse_status(rq_status: bytes) -> Status | None:
    return _STATUSES.get(rq_status, "queued") if rq_status else None


def in_slices(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Redis serves nobody else while a script runs, so the ids are sent a few at a time."""
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


async def read_statuses(store: Store, ids: Sequence[str]) -> list[Status | None]:
    return [parse_status(reply) for some in in_slices(ids) for reply in await store.run("status", ids=some)]


async def list_group(store: Store, group: str) -> list[str]:
    """The ids of a group's jobs, in the order that they were submitted."""
    if not isinstance(group, str):
        raise ValueError("group: give the group's name")
    members: set[tuple[bytes, bytes]] = set()
    cursor = b""
    while cursor != b"0":
        cursor, page = await store.run("group", group=group, cursor=cursor.decode() or "0")
        members.update(map(tuple, page))
    return [job_id.decode() for _created, job_id in sorted(members)]


async def list_workers(store: Store) -> list[WorkerInfo]:
    workers = []
    for info in await store.run("workers"):
        with suppress(ValueError):  # One worker's damaged record must not hide the others.
            workers.append(WorkerInfo.model_validate_json(info))
    return sorted(workers, key=lambda worker: worker.name)


async def served_models(store: Store) -> set[str]:
    """The models that have, or have recently had, a worker. Submitting a job for a model does not add it."""
    return {layout.parse_queue_name(name.decode(errors="replace"))[0] for name in await store.run("served")}


async def list_queues(store: Store) -> list[QueueInfo]:
    queues = []
    for name, queued, running, waited in await store.run("queues"):
        model, priority = layout.parse_queue_name(name.decode(errors="replace"))
        if priority in PRIORITIES:
            queues.append(
                QueueInfo(model=model, priority=priority, queued=queued, running=running, oldest_wait=waited / 1000)
            )
    return sorted(queues, key=lambda queue: (queue.model, PRIORITIES.index(queue.priority)))
