"""`genq submit`, `stream`, `result` and `cancel`."""

import asyncio
import re
import sys
from typing import Annotated

import typer
from pydantic import TypeAdapter

from genq.async_client import AsyncClient
from genq.cli.answers import check_ending, print_result, print_stream
from genq.cli.asking import attended, enqueue
from genq.cli.exits import Exit, Stop, distinct_statuses
from genq.cli.options import AsJson, ModelName, RedisUrl, endpoint_of, setting
from genq.cli.question import Question, takes_question
from genq.cli.terminal import note, show, show_json
from genq.client import Client
from genq.operations import cancelling, inspecting
from genq_protocol import Priority, Request
from genq_protocol.request import DEFAULT_RESULT_TTL, JOB_ID
from genq_protocol.schema import Name
from genq_protocol.store import Endpoint

JobId = Annotated[str, typer.Argument(metavar="ID", help="The id that submit printed.")]

_OUTCOMES = {True: "cancelled", False: "already_ended", None: "not_found"}


@takes_question
@distinct_statuses()
def submit(
    question: Question,
    model: ModelName,
    redis_url: RedisUrl = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print the answer. Ctrl-C cancels the job.")] = False,
    as_json: AsJson = False,
    job_id: Annotated[str | None, typer.Option("--id", help="Makes it safe to submit again. Default: random.")] = None,
    priority: Annotated[Priority, setting("priority", "Urgent jobs go first, and preempt.")] = "normal",
    group: Annotated[str | None, setting("group", "A name for cancelling jobs together.")] = None,
    queue_timeout: Annotated[float | None, setting("queue_timeout", "Seconds to wait for a worker.")] = None,
    result_ttl: Annotated[float, setting("result_ttl", "Seconds that the result is kept.")] = DEFAULT_RESULT_TTL,
    cache_scope: Annotated[str | None, setting("cache_scope", "Share cached prompts only within this name.")] = None,
) -> None:
    """Queue a job, and print its id or stream its answer."""
    placement = {
        "model": model,
        "job_id": job_id,
        "priority": priority,
        "group": group,
        "queue_timeout": queue_timeout,
        "result_ttl": result_ttl,
        "cache_scope": cache_scope,
    }
    request = Request.model_validate(question.request.model_copy(update=placement))
    with Client(endpoint_of(redis_url)) as client:
        if stream:
            with attended(client, request) as job:
                note(f"Job {job.id}")
                check_ending(job, print_stream(job, job.stream(), "events" if as_json else "text"))
        elif as_json:
            show_json({"id": enqueue(client, request).id})
        else:
            show(f"{enqueue(client, request).id}\n", sys.stdout)


@distinct_statuses()
def stream(
    job_id: JobId,
    redis_url: RedisUrl = None,
    after: Annotated[int, typer.Option(min=0, help="Begin after the event with this seq.")] = 0,
    idle_timeout: Annotated[float | None, typer.Option(min=0, help="Give up after so many silent seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's answer from its start, as it is written. Ctrl-C leaves the job running."""
    with Client(endpoint_of(redis_url)) as client:
        job = client.job(job_id)
        try:
            end = print_stream(job, job.stream(after, idle_timeout=idle_timeout), "events" if as_json else "text")
        except KeyboardInterrupt:
            note(f"Detached. To stop the job: genq cancel {job.id}")
            raise
        check_ending(job, end)


@distinct_statuses()
def result(
    job_id: JobId,
    redis_url: RedisUrl = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Give up after so many seconds. The job goes on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job to end, and print its answer."""
    with Client(endpoint_of(redis_url)) as client:
        print_result(client.job(job_id), as_json, timeout)


@distinct_statuses()
def cancel(
    job_ids: Annotated[list[str] | None, typer.Argument(metavar="ID...", help="The jobs to cancel.")] = None,
    # GENQ_GROUP is not read, because a value that was set for `submit` must not cancel anything.
    group: Annotated[str | None, typer.Option(help="Cancel every job of this group.")] = None,
    redis_url: RedisUrl = None,
    as_json: AsJson = False,
) -> None:
    """Cancel jobs, whether they are queued or running."""
    if bool(job_ids) == (group is not None):
        raise Stop(Exit.USAGE, "Give either job ids or --group.")
    TypeAdapter(dict[str, Name | None]).validate_python({"group": group})
    outcomes = asyncio.run(_cancel(endpoint_of(redis_url), job_ids or [], group))
    ids = {name: [id for id in outcomes if outcomes[id] is outcome] for outcome, name in _OUTCOMES.items()}
    if as_json:
        show_json(ids)
    elif ids["cancelled"] or ids["already_ended"]:
        note(f"Cancelled {len(ids['cancelled'])}; {len(ids['already_ended'])} had already ended.")
    if group and not outcomes:
        raise Stop(Exit.NOT_FOUND, f"The group {group!r} has no jobs.")
    if job_ids and ids["not_found"]:
        raise Stop(Exit.NOT_FOUND, f"There is no job {', '.join(map(repr, ids['not_found']))}.")


async def _cancel(endpoint: Endpoint, job_ids: list[str], group: str | None) -> dict[str, bool | None]:
    async with AsyncClient(endpoint) as client:
        store = client.store
        ids = await inspecting.list_group(store, group) if group else job_ids
        outcomes: dict[str, bool | None] = dict.fromkeys(ids)
        possible = [id for id in outcomes if re.fullmatch(JOB_ID, id)]
        return outcomes | dict(zip(possible, await cancelling.cancel(store, possible, delete=False), strict=True))
