"""Builds a streamed response from the events of a call's jobs."""

from collections.abc import Iterable, Iterator
from typing import Any

from genq.openai_api.calls import Call
from genq.openai_api.logprobs import (
    HeldScores,
    Scores,
    chat_logprobs,
    completion_logprobs,
    offsets_in,
    running_offsets,
)
from genq.openai_api.responses import check_ran, envelope, prompt_text, total_usage
from genq_protocol import Content, End, Event, Prefill, Reasoning, Request, Started, ToolCalled, Usage
from genq_protocol.events import Sampled
from genq_protocol.result import raise_if_failed

Json = dict[str, Any]


class Chunker:
    def __init__(self, call: Call, response_id: str) -> None:
        self._call = call
        self._envelope = envelope(call, response_id, streamed=True)
        if call.body.stream_options.include_usage:
            self._envelope["usage"] = None
        self._choices = [_ChatChoice(call) if call.is_chat else _TextChoice(call, each) for each in call.requests]
        self._roles_pending = call.is_chat
        self._started: set[int] = set()
        self._usages = [Usage()] * len(call.requests)

    def chunks(self, index: int, event: Event) -> list[Json]:
        """The chunks for one event of the job of choice `index`. Raises if the event says that the job failed.

        The chunks' arrays of log-probabilities are iterators.
        """
        if isinstance(event, Started):
            self._started.add(index)
        elif isinstance(event, End):
            raise_if_failed(event)
            check_ran(event.finish_reason, has_started=index in self._started)
            self._usages[index] = event.usage
        chunks = [self._chunk(index, part) for part in self._choices[index].parts(event)]
        # OpenAI's SDK must first see the choices in order, so all their roles go before any choice's text.
        if chunks and self._roles_pending:
            self._roles_pending = False
            role = {"delta": {"role": "assistant", "content": ""}}
            return [self._chunk(each, role) for each in range(len(self._choices))] + chunks
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._call.body.stream_options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": total_usage(self._call, self._usages)}]

    def _chunk(self, index: int, part: Json) -> Json:
        return self._envelope | {"choices": [{"index": index, "logprobs": None, "finish_reason": None, **part}]}


class _ChatChoice:
    def __init__(self, call: Call) -> None:
        self._most_calls = call.most_tool_calls
        self._calls = 0

    def parts(self, event: Event) -> Iterator[Json]:
        if not isinstance(event, Sampled):
            return
        if (delta := self._delta(event)) or event.logprobs:
            yield {"delta": delta, "logprobs": chat_logprobs(event.logprobs) if event.logprobs else None}
        if isinstance(event, End):
            yield {"delta": {}, "finish_reason": event.finish_reason}

    def _delta(self, event: Sampled) -> Json:
        if isinstance(event, Content | Reasoning) and event.text:
            return {"content" if isinstance(event, Content) else "reasoning_content": event.text}
        if isinstance(event, ToolCalled) and self._calls != self._most_calls:
            self._calls += 1
            return {"tool_calls": [{"index": self._calls - 1, **event.tool_call.model_dump()}]}
        return {}


class _TextChoice:
    def __init__(self, call: Call, request: Request) -> None:
        self._request = request
        self._echoes = call.echoes
        self._scored = HeldScores()
        self._offset: int | None = None  # Where the next token's text starts. None until the prefill is over.

    def parts(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Prefill):
            self._scored.add(event.logprobs or ())
        if not isinstance(event, Sampled):
            return
        if self._offset is None:
            scored, self._scored = self._scored, HeldScores()
            prompt = prompt_text(self._request, scored)
            self._offset = len(prompt)
            if self._echoes:
                yield self._part(prompt, scored, offsets_in(prompt, scored))
        entries = event.logprobs or []
        *offsets, self._offset = running_offsets(entries, self._offset)
        if isinstance(event, End):
            yield self._part("", entries, offsets) | {"finish_reason": event.finish_reason}
        elif isinstance(event, Content) and (event.text or entries):
            yield self._part(event.text, entries, offsets)

    def _part(self, text: str, entries: Scores, offsets: Iterable[int]) -> Json:
        is_scored = self._request.sampling.logprobs is not None
        return {"text": text, "logprobs": completion_logprobs(entries, offsets) if is_scored else None}
