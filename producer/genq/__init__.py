"""The genq client: submit generation jobs to Redis, stream them, and cancel them."""

from genq.async_client import AsyncClient, AsyncJob
from genq.client import Client, Job
from genq.submitting import NoWorkerWarning
from genq_protocol import (
    Content,
    End,
    Event,
    GenqError,
    JobConflict,
    JobFailed,
    JobNotFound,
    Message,
    ModelError,
    Prefill,
    QueueInfo,
    RedisUnavailable,
    Request,
    Result,
    Sampling,
    Started,
    WorkerInfo,
)

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Content",
    "End",
    "Event",
    "GenqError",
    "Job",
    "JobConflict",
    "JobFailed",
    "JobNotFound",
    "Message",
    "ModelError",
    "NoWorkerWarning",
    "Prefill",
    "QueueInfo",
    "RedisUnavailable",
    "Request",
    "Result",
    "Sampling",
    "Started",
    "WorkerInfo",
]
