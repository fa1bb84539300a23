"""`genq run`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from genq import Client, Request
from genq.cli.answers import check_ending, print_result, print_stream
from genq.cli.asking import attended
from genq.cli.engine_options import DEMO_MODEL, Model, takes_engine_settings
from genq.cli.exits import Exit
from genq.cli.options import AsJson
from genq.cli.question import Question, takes_question
from genq.cli.terminal import note
from genq_worker.embedded import embedded


@takes_question
@takes_engine_settings(without=("max_jobs", "max_context", "chunk_size", "kv_cache_tokens", "cuda_graphs", "overlap"))
def run(question: Question, model: Model = DEMO_MODEL, *, engine: dict[str, Any], as_json: AsJson = False) -> None:
    """Stream one answer through a private queue and worker. No Redis server is needed."""
    if sys.stderr.isatty():
        note(f"Loading {model}. The first start on a machine also compiles the kernels.")
    with ExitStack() as stack:
        with _ctrl_c_exits_at_once():
            client = stack.enter_context(embedded(model, quiet=True, **engine))
        _answer(client, question.request, question.fallback, as_json)


def _answer(client: Client, request: Request, fallback: Request | None, as_json: bool) -> None:
    with attended(client, request) as job:
        end = print_stream(job, job.stream(), "nothing" if as_json else "text")
    if fallback and end and end.error and end.error.code == "no_chat_template":
        note("The model has no chat template, so the prompt is continued as plain text.")
        _answer(client, fallback, None, as_json)
    elif as_json:
        print_result(job, as_json=True)
    else:
        check_ending(job, end)


@contextmanager
def _ctrl_c_exits_at_once() -> Iterator[None]:
    """An ordinary exit would wait for a download to finish, or abort under the thread that is loading."""
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(Exit.INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
