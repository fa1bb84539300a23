"""Builds a call's whole response from the results of its jobs."""

import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from pydantic_core import to_jsonable_python

from genq.openai_api.calls import Call
from genq.openai_api.errors import ApiError
from genq.openai_api.logprobs import Scores, chat_logprobs, completion_logprobs, offsets_in, running_offsets
from genq_protocol import Request, Result, Usage
from genq_protocol.logprobs import token_bytes


def response_body(call: Call, results: Sequence[Result], response_id: str) -> dict[str, Any]:
    """`results` are in the order of `call.requests`. Raises `ApiError` if one timed out in the queue."""
    choices = [choice_body(call, index, result) for index, result in enumerate(results)]
    usages = [result.usage for result in results]
    return whole_body(call, to_jsonable_python(choices), usages, response_id)


def choice_body(call: Call, index: int, result: Result) -> dict[str, Any]:
    """Its arrays of log-probabilities are iterators. Raises `ApiError` if the job timed out in the queue."""
    check_ran(result.finish_reason, has_started=result.attempts > 0)
    answer = _chat_answer(call, result) if call.is_chat else _completion_answer(call, call.requests[index], result)
    return {"index": index, **answer, "finish_reason": result.finish_reason}


def whole_body(call: Call, choices: Sequence[object], usages: Sequence[Usage], response_id: str) -> dict[str, Any]:
    return envelope(call, response_id, streamed=False) | {"choices": choices, "usage": total_usage(call, usages)}


def is_scored(call: Call) -> bool:
    """Whether its jobs write log-probabilities, which make a log hundreds of times as large."""
    samplings = (request.sampling for request in call.requests)
    return any(each.logprobs is not None or each.prompt_logprobs is not None for each in samplings)


def envelope(call: Call, response_id: str, streamed: bool) -> dict[str, Any]:
    chat_kind = "chat.completion.chunk" if streamed else "chat.completion"
    kind = chat_kind if call.is_chat else "text_completion"
    return {"id": response_id, "object": kind, "created": int(time.time()), "model": call.model}


def check_ran(finish_reason: str | None, has_started: bool) -> None:
    if finish_reason == "timeout" and not has_started:
        raise ApiError(504, "No worker took the job within its queue_timeout.", code="queue_timeout")


def total_usage(call: Call, usages: Sequence[Usage]) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    n = call.body.n
    by_prompt = [usages[start : start + n] for start in range(0, len(usages), n)]
    prompt = sum(max(usage.prompt_tokens for usage in samples) for samples in by_prompt)
    cached = sum(min(usage.cached_tokens for usage in samples) for samples in by_prompt)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def prompt_text(request: Request, scored: Scores) -> str:
    """Token ids have no text unless they were scored."""
    if isinstance(request.prompt, str):
        return request.prompt
    return b"".join(token_bytes(entry.text, entry.raw_bytes) for entry in scored).decode(errors="replace")


def _chat_answer(call: Call, result: Result) -> dict[str, Any]:
    message: dict[str, Any] = result.message | {"refusal": None}
    if result.tool_calls:
        message |= {"content": result.text or None, "tool_calls": message["tool_calls"][: call.most_tool_calls]}
    return {"message": message, "logprobs": None if result.logprobs is None else chat_logprobs(result.logprobs)}


def _completion_answer(call: Call, request: Request, result: Result) -> dict[str, Any]:
    scored = result.prompt_logprobs or []
    prompt = prompt_text(request, scored)
    logprobs = None
    if result.logprobs is not None:
        offsets = chain(offsets_in(prompt, scored), running_offsets(result.logprobs, len(prompt))[:-1])
        logprobs = completion_logprobs(scored + result.logprobs, offsets)
    return {"text": prompt + result.text if call.echoes else result.text, "logprobs": logprobs}
