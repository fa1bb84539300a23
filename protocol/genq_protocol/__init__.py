"""What producers, workers and the engine agree on."""

from genq_protocol.errors import GenqError, JobConflict, JobFailed, JobNotFound, ModelError, RedisUnavailable
from genq_protocol.events import Content, End, Event, FinishReason, Prefill, Started, Usage
from genq_protocol.fleet import QueueInfo, Status, WorkerInfo
from genq_protocol.request import PRIORITIES, Message, Priority, Request
from genq_protocol.result import Result, Timings
from genq_protocol.sampling import Sampling

__all__ = [
    "PRIORITIES",
    "Content",
    "End",
    "Event",
    "FinishReason",
    "GenqError",
    "JobConflict",
    "JobFailed",
    "JobNotFound",
    "Message",
    "ModelError",
    "Prefill",
    "Priority",
    "QueueInfo",
    "RedisUnavailable",
    "Request",
    "Result",
    "Sampling",
    "Started",
    "Status",
    "Timings",
    "Usage",
    "WorkerInfo",
]
