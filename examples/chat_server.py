"""A chat back end whose stream survives a page reload, and a restart of this server too.

A reply is a job, and its text is in Redis, so this server keeps nothing. The page remembers the job's id, and after a
reload it asks for the same stream again.

It needs starlette and uvicorn, which come with genq's `gateway` extra. Start a worker, set GENQ_REDIS_URL and
GENQ_MODEL, run this, and open http://127.0.0.1:8080:

    uvicorn --app-dir examples chat_server:app --port 8080

Anyone who knows a reply's id can read or stop it. Add your own login before you let other machines in.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from genq import AsyncClient, AsyncJob, JobConflict, JobNotFound, RedisUnavailable, Sampling

ERROR_STATUSES = {ValueError: 400, JobNotFound: 404, JobConflict: 409, RedisUnavailable: 503}


async def show_page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name("chat_page.html"))


async def start_reply(request: Request) -> Response:
    """The page chooses the id. Sending the same id and messages again starts no second job."""
    messages = await request.json()
    await request.state.client.submit(messages=messages, job_id=job_id(request), sampling=Sampling(max_tokens=500))
    return Response(status_code=202)


async def stream_reply(request: Request) -> Response:
    """A reloaded page reads from the start. A browser that lost its connection says which event it saw last."""
    job = await request.state.client.job(job_id(request))
    last_seen = int(request.headers.get("Last-Event-ID", 0))
    return StreamingResponse(server_sent_events(job, last_seen), media_type="text/event-stream")


async def stop_reply(request: Request) -> Response:
    await request.state.client.cancel(job_id(request))
    return Response(status_code=204)


def job_id(request: Request) -> str:
    """The prefix keeps visitors away from the other jobs in the same Redis."""
    return f"chat-{request.path_params['id']}"


async def server_sent_events(job: AsyncJob, after: int) -> AsyncIterator[str]:
    # When the browser goes away this loop ends, but the job goes on.
    async for event in job.stream(after=after):
        if event.type in ("content", "end"):
            yield f"id: {event.seq}\nevent: {event.type}\ndata: {event.model_dump_json()}\n\n"


async def report_error(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in ERROR_STATUSES.items() if isinstance(error, kind))
    return PlainTextResponse(str(error), status)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, AsyncClient]]:
    async with AsyncClient() as client:  # One client serves every visitor.
        yield {"client": client}


app = Starlette(
    routes=[
        Route("/", show_page),
        Route("/replies/{id}", start_reply, methods=["PUT"]),
        Route("/replies/{id}", stream_reply, methods=["GET"]),
        Route("/replies/{id}", stop_reply, methods=["DELETE"]),
    ],
    exception_handlers=dict.fromkeys(ERROR_STATUSES, report_error),
    lifespan=lifespan,
)
