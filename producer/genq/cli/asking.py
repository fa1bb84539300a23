"""Submits a command's job, and cancels it if the command's user leaves."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from genq.cli.exits import Exit, Stop
from genq.cli.terminal import note
from genq.client import Client, Job
from genq_protocol import JobNotFound, RedisUnavailable, Request


def enqueue(client: Client, request: Request) -> Job:
    try:
        (job,) = client.submit_many([request])
    except ValueError as error:  # It is too large.
        raise Stop(Exit.USAGE, str(error)) from None
    return job


@contextmanager
def attended(client: Client, request: Request) -> Iterator[Job]:
    """Submit a job, and cancel it if the user presses Ctrl-C or the output's pipe is closed."""
    job_id = request.job_id or uuid.uuid4().hex  # Chosen here, since Ctrl-C can come before Redis has answered.
    try:
        yield enqueue(client, request.model_copy(update={"job_id": job_id}))
    except KeyboardInterrupt:
        if _cancel(client, job_id):
            note(f"Job {job_id} was cancelled.")
        raise
    except SystemExit:  # From `show`: nobody reads the output any more.
        _cancel(client, job_id)
        raise


def _cancel(client: Client, job_id: str) -> bool:
    try:
        return client.cancel(job_id)
    except JobNotFound:
        return False
    except RedisUnavailable as error:
        note(f"Job {job_id} may not have been cancelled. {error}")
        return False
