"""What producers, workers and the engine agree on."""

from genq_protocol.errors import GenqError, JobConflict, JobFailed, JobNotFound, ModelError, RedisUnavailable
from genq_protocol.events import (
    Content,
    End,
    Event,
    FinishReason,
    Logprob,
    Prefill,
    Reasoning,
    Started,
    ToolCalled,
    Usage,
)
from genq_protocol.fleet import QueueInfo, Status, WorkerInfo
from genq_protocol.images import image_part
from genq_protocol.priorities import PRIORITIES, Priority
from genq_protocol.prompts import Message
from genq_protocol.request import Request
from genq_protocol.result import Result, Timings
from genq_protocol.sampling import Sampling
from genq_protocol.tools import FailedCall, ToolCall

__all__ = [
    "PRIORITIES",
    "Content",
    "End",
    "Event",
    "FailedCall",
    "FinishReason",
    "GenqError",
    "JobConflict",
    "JobFailed",
    "JobNotFound",
    "Logprob",
    "Message",
    "ModelError",
    "Prefill",
    "Priority",
    "QueueInfo",
    "Reasoning",
    "RedisUnavailable",
    "Request",
    "Result",
    "Sampling",
    "Started",
    "Status",
    "Timings",
    "ToolCall",
    "ToolCalled",
    "Usage",
    "WorkerInfo",
    "image_part",
]
