"""RQ's records of a job, its outcome and a worker, written by RQ's own classes."""

import base64
import hashlib
import json
import math
import os
import socket
import zlib
from functools import cache
from typing import Any

from pydantic import ValidationError
from redis import Redis
from rq import Worker
from rq.job import Job
from rq.results import Result as RqResult
from rq.serializers import JSONSerializer
from rq.utils import now

from genq_protocol.errors import JobFailed, describe
from genq_protocol.limits import MAX_REQUEST_BYTES
from genq_protocol.prompts import AnyPrompt, Message, as_chat, images_in
from genq_protocol.request import Request
from genq_protocol.store.affinity import affinity_key
from genq_protocol.store.layout import queue_name
from genq_protocol.tools import AllowedTools, BrokenCall

FUNCTION = "genq.generate"  # Only a label: nothing is ever imported by name.

# RQ's classes insist on a connection. This one is never opened.
_UNUSED = Redis()
_BYTES_PER_TOKEN = 3  # Low, so that a worker rarely takes a prompt that it has no room for.
_TOKENS_PER_IMAGE = 1000
_SMALL_BYTES = 2**18
_ENVELOPE_BYTES = 100  # What RQ writes around the request.
_BASE64_SLICE = 3 * 2**18  # A multiple of three, so that slices need no padding.


def job_fields(job_id: str, model: str, request: Request) -> dict[str, Any]:
    written = request.model_dump(mode="json", exclude_defaults=True, exclude={"job_id"}) | {"model": model}
    canonical = json.dumps(written, sort_keys=True).encode()
    if len(canonical) > MAX_REQUEST_BYTES:
        raise ValueError(f"The request is {len(canonical)} bytes as JSON, and may be at most {MAX_REQUEST_BYTES}.")
    job = Job.create(
        FUNCTION,
        kwargs=written,
        id=job_id,
        origin=queue_name(model, request.priority),
        description=FUNCTION,  # RQ's default would show the prompt.
        timeout=-1,
        result_ttl=math.ceil(request.result_ttl),
        failure_ttl=math.ceil(request.result_ttl),
        connection=_UNUSED,
    )
    # `Job.create` would check the serializer against a protocol, which takes a sixth of a submit's time.
    job.serializer = JSONSerializer
    ours = {
        "genq_format": _lowest_format(request),
        "genq_digest": hashlib.sha256(canonical).hexdigest()[:32],
        "genq_size": _estimate_tokens(request),
        "genq_images": request.image_count or None,
        "genq_ttl": _milliseconds(request.result_ttl),
        "genq_patience": request.queue_timeout and _milliseconds(request.queue_timeout),
        "genq_group": request.group,
        "genq_affinity": affinity_key(written),
    }
    return {name: value for name, value in (job.to_dict() | ours).items() if value not in (None, "")}


def is_small(data: bytes) -> bool:
    """Whether a job's `data` is quick to read."""
    try:
        return len(zlib.decompressobj().decompress(data, _SMALL_BYTES)) < _SMALL_BYTES
    except zlib.error:
        return True


def read_request(data: bytes) -> Request:
    """The request in a job's `data` field. Anything else there raises `JobFailed`."""
    try:
        unpacked = zlib.decompressobj().decompress(data, MAX_REQUEST_BYTES + _ENVELOPE_BYTES)
        if len(unpacked) == MAX_REQUEST_BYTES + _ENVELOPE_BYTES:
            raise JobFailed("invalid_request", f"The request is more than {MAX_REQUEST_BYTES} bytes as JSON.")
        function, _instance, args, written = json.loads(unpacked)
    except (zlib.error, ValueError, TypeError, RecursionError) as error:
        raise JobFailed("invalid_request", "The job was not written with RQ's JSON serializer.") from error
    if function != FUNCTION:
        raise JobFailed("invalid_request", f"The job calls another function than {FUNCTION}.")
    if args:
        raise JobFailed("invalid_request", "The job has positional arguments. Give the request's fields as kwargs.")
    try:
        return Request.model_validate(written)
    except ValidationError as error:
        raise JobFailed("invalid_request", f"The request is invalid: {describe(error)}") from error


def failure_fields(failure: JobFailed, worker: str) -> list[str]:
    """An entry of RQ's result stream, as alternating names and values."""
    return _outcome_fields(RqResult.Type.FAILED, worker, f"{failure.code}: {failure.message}")


def success_fields(result_json: bytes, worker: str) -> list[bytes]:
    """Like `failure_fields`. RQ would encode the result in one call, which holds the GIL throughout."""
    starts = range(0, len(result_json), _BASE64_SLICE)
    encoded = b"".join(base64.b64encode(result_json[start : start + _BASE64_SLICE]) for start in starts)
    return [*_fields_of_any_success(worker), b"return_value", encoded]


def worker_fields(name: str, queues: list[str]) -> dict[str, Any]:
    worker = Worker(queues, name, connection=_UNUSED, serializer=JSONSerializer, prepare_for_work=False)
    worker.hostname, worker.pid = socket.gethostname(), os.getpid()
    worker.birth_date = worker.last_heartbeat = now()
    return worker.serialize()


@cache
def _fields_of_any_success(worker: str) -> tuple[bytes, ...]:
    return tuple(map(str.encode, _outcome_fields(RqResult.Type.SUCCESSFUL, worker)))


def _outcome_fields(kind: RqResult.Type, worker: str, failure: str | None = None) -> list[str]:
    record = RqResult("", kind, _UNUSED, exc_string=failure, worker_name=worker, serializer=JSONSerializer)
    return [str(part) for pair in record.serialize().items() for part in pair]


def _lowest_format(request: Request) -> int:
    """The oldest format that can hold the request.

    A worker leaves jobs of a newer format alone, so a fleet can be upgraded one worker at a time.
    """
    messages = as_chat(request.messages) + as_chat(request.sampling.negative_prompt)
    calls = (call for message in messages for call in message.tool_calls or ())
    needs_format_2 = (
        request.reasoning_effort
        or request.chat_template_kwargs
        or isinstance(request.tool_choice, AllowedTools)
        or any(isinstance(call, BrokenCall) for call in calls)
        or any(image.detail == "original" for image in images_in(messages))
    )
    return 2 if needs_format_2 else 1


def _estimate_tokens(request: Request) -> int:
    as_json = [json.dumps(value) for value in (request.offered_tools, request.chat_template_kwargs) if value]
    return sum(map(_tokens_in, [request.prompt, request.messages, request.sampling.negative_prompt, *as_json]))


def _tokens_in(prompt: AnyPrompt | None) -> int:
    if isinstance(prompt, str):
        return len(prompt.encode()) // _BYTES_PER_TOKEN + 1
    return sum(map(_tokens_in_message, as_chat(prompt))) or len(prompt or ())


def _tokens_in_message(message: Message) -> int:
    parts = sum(_tokens_in(part.text) if part.type == "text" else _TOKENS_PER_IMAGE for part in message.parts)
    return parts + sum(_tokens_in(call.function.arguments) for call in message.tool_calls or ())


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
