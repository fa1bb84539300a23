"""Prints a job's answer. The text goes to standard output, and all else to standard error."""

import sys
from collections.abc import Iterable
from contextlib import closing
from typing import Literal, TextIO, get_args

from genq.cli.exits import Exit, Stop
from genq.cli.progress import ProgressLine
from genq.cli.terminal import note, show, show_json
from genq.client import Job
from genq_protocol import Content, End, Event, FinishReason, JobFailed, Reasoning, ToolCall, ToolCalled

Form = Literal["text", "events", "nothing"]


class _Writer:
    """Thoughts, text and notes may share a terminal, so each begins on a line of its own."""

    def __init__(self) -> None:
        self._unfinished: set[TextIO] = set()

    def thought(self, text: str) -> None:
        self._write(text, sys.stderr)

    def text(self, text: str) -> None:
        if text:
            self._end_line(sys.stderr)
        self._write(text, sys.stdout)

    def call(self, call: ToolCall) -> None:
        self._end_line(sys.stderr)
        if sys.stdout.isatty():
            self._end_line(sys.stdout)
        note(f"The model calls {call.function.name} with {call.function.arguments}")

    def close(self) -> None:
        self._end_line(sys.stderr)
        self._end_line(sys.stdout)

    def _write(self, text: str, stream: TextIO) -> None:
        if text:
            self._unfinished.add(stream)
            show(text, stream)

    def _end_line(self, stream: TextIO) -> None:
        if stream in self._unfinished:
            self._unfinished.remove(stream)
            show("\n", stream)


def print_stream(job: Job, events: Iterable[Event], form: Form) -> End | None:
    """Returns the end event, unless the stream began after it."""
    with closing(_Writer()) as writer, ProgressLine("Waiting for a worker") as progress:
        for event in events:
            progress.follow(event)
            if form == "events":
                progress.clear()
                show_json({"id": job.id} | event.model_dump(mode="json", exclude_none=True))
            elif form == "text" and isinstance(event, ToolCalled):
                progress.clear()
                writer.call(event.tool_call)
            elif form == "text" and isinstance(event, Reasoning | Content) and event.text:
                progress.clear()
                write = writer.text if isinstance(event, Content) else writer.thought
                write(event.text)
            if isinstance(event, End):
                return event
    return None


def print_result(job: Job, as_json: bool, timeout: float | None = None) -> None:
    """Waits for the job, and raises unless it ended well."""
    try:
        with ProgressLine("Waiting for the job to end"):
            result = job.result(timeout)
    except JobFailed as failure:
        if as_json:
            show_json({"id": job.id, "error": {"code": failure.code, "message": failure.message}})
        raise _failed(job, failure.code, failure.message) from None
    if as_json:
        show_json({"id": job.id} | result.model_dump(mode="json"))
    else:
        with closing(_Writer()) as writer:
            writer.thought(result.reasoning)
            writer.text(result.text)
            for call in result.tool_calls:
                writer.call(call)
    _check_reason(job, result.finish_reason)


def check_ending(job: Job, end: End | None) -> None:
    """Raises unless the job ended well."""
    if end and end.error:
        raise _failed(job, end.error.code, end.error.message)
    _check_reason(job, end.finish_reason if end else job.result().finish_reason)


def _failed(job: Job, code: str, message: str) -> Stop:
    hint = " On the command line, that is --raw." if code == "no_chat_template" else ""
    return Stop(Exit.FAILED, f"Job {job.id} failed with {code}: {message}{hint}")


def _check_reason(job: Job, reason: str | None) -> None:
    if reason == "cancelled":
        raise Stop(Exit.CANCELLED, f"Job {job.id} was cancelled.")
    if reason == "timeout":
        raise Stop(Exit.TIMED_OUT, f"Job {job.id} ran out of time, running or waiting for a worker.")
    if reason == "length" and sys.stderr.isatty():
        note("The answer was cut off by max_tokens or the end of the context.")
    if reason not in get_args(FinishReason):
        note(f"The job ended for a reason that this genq does not know: {reason}")
