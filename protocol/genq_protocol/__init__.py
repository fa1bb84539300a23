"""What producers, workers and the engine agree on."""

from genq_protocol.errors import GenqError, JobConflict, JobFailed, JobNotFound, ModelError, RedisUnavailable
from genq_protocol.request import PRIORITIES, Message, Priority, Request
from genq_protocol.result import FinishReason, Result, Timings, Usage
from genq_protocol.sampling import Sampling

__all__ = [
    "PRIORITIES",
    "FinishReason",
    "GenqError",
    "JobConflict",
    "JobFailed",
    "JobNotFound",
    "Message",
    "ModelError",
    "Priority",
    "RedisUnavailable",
    "Request",
    "Result",
    "Sampling",
    "Timings",
    "Usage",
]
