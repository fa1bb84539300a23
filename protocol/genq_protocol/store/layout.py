"""The names of keys and channels. RQ's come from RQ."""

from typing import cast
from urllib.parse import quote, unquote

from rq import Queue, Worker
from rq.command import PUBSUB_CHANNEL_TEMPLATE
from rq.defaults import RQ_KEY_PREFIX
from rq.executions import ExecutionRegistry
from rq.job import Job
from rq.registry import (
    CanceledJobRegistry,
    DeferredJobRegistry,
    FailedJobRegistry,
    FinishedJobRegistry,
    ScheduledJobRegistry,
    StartedJobRegistry,
)
from rq.results import Result
from rq.scheduler import SCHEDULER_LOCKING_KEY_TEMPLATE
from rq.suspension import WORKERS_SUSPENDED
from rq.worker_registration import WORKERS_BY_QUEUE_KEY

from genq_protocol.priorities import Priority

FORMAT = 2  # The newest stored format that this genq reads.
QUEUE_PREFIX = "genq:"

# Whole keys, and prefixes that take a job id, a queue name, a worker name or a group.
KEYS: dict[str, str] = {
    "affinity": "genq:affinity",
    "log": "genq:log:",
    "cancel": "genq:cancel:",
    "upload": "genq:upload:",
    "group": "genq:group:",
    "leases": "genq:leases",
    "deadlines": "genq:deadlines",
    "served": "genq:served",
    "unexpiring": "genq:unexpiring",
    "damaged": "genq:damaged:",
    "nothing": "genq:nothing",  # Never exists.
    "job": Job.redis_job_namespace_prefix,
    "results": Result.get_key(""),
    "execution": f"{RQ_KEY_PREFIX}:execution:",
    "executions": ExecutionRegistry.key_template.format(""),
    "queue": Queue.redis_queue_namespace_prefix,
    "queues": Queue.redis_queues_keys,
    "started": StartedJobRegistry.key_template.format(""),
    "finished": FinishedJobRegistry.key_template.format(""),
    "failed": FailedJobRegistry.key_template.format(""),
    "canceled": CanceledJobRegistry.key_template.format(""),
    "scheduled": ScheduledJobRegistry.key_template.format(""),
    "deferred": DeferredJobRegistry.key_template.format(""),
    "scheduler_lock": SCHEDULER_LOCKING_KEY_TEMPLATE % "",
    "worker": Worker.redis_worker_namespace_prefix,
    "workers": Worker.redis_workers_keys,
    "workers_of": WORKERS_BY_QUEUE_KEY % "",
    "suspended": WORKERS_SUSPENDED,
}


def channels(database: int) -> dict[str, str]:
    """Prefixes of channels. Pub/sub ignores database numbers, so ours carry one in the name."""
    ours = {kind: f"genq:{database}:{kind}:" for kind in ("events", "ended", "queued", "cancels")}
    return ours | {"commands": PUBSUB_CHANNEL_TEMPLATE % ""}


def queue_name(model: str, priority: Priority) -> str:
    # RQ joins queue names with commas and prints them to terminals.
    return f"{QUEUE_PREFIX}{quote(model)}:{priority}"


def parse_queue_name(name: str) -> tuple[str, Priority]:
    model, _, priority = name.removeprefix(QUEUE_PREFIX).rpartition(":")
    return unquote(model), cast(Priority, priority)
