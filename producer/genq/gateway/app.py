"""The gateway's routes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from genq import AsyncClient, GenqError, RedisUnavailable
from genq.gateway.access import Guard
from genq.gateway.answer import Answer
from genq.gateway.catalog import Catalog
from genq.gateway.jobs import Jobs
from genq.gateway.replies import Reply, failure, gateway_stopping
from genq.gateway.request_body import BodyReader, Reservation
from genq.gateway.settings import GatewaySettings
from genq.openai_api import CHAT, COMPLETIONS, ApiError
from genq_protocol.store import Endpoint


def make_app(endpoint: Endpoint, settings: GatewaySettings) -> Starlette:
    api = _Api(AsyncClient(endpoint), settings)
    guarded = partial(Route, middleware=[Middleware(Guard, settings.api_key)])
    # A browser never adds a key by itself, so a page that has one may be from anywhere.
    any_page = Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    return Starlette(
        routes=[
            guarded(CHAT, partial(api.generate, CHAT), methods=["POST"]),
            guarded(COMPLETIONS, partial(api.generate, COMPLETIONS), methods=["POST"]),
            guarded(CHAT + "/{id}/cancel", api.cancel, methods=["POST"]),
            guarded(COMPLETIONS + "/{id}/cancel", api.cancel, methods=["POST"]),
            guarded("/v1/models", api.list_models),
            guarded("/v1/models/{name:path}", api.get_model),
            Route("/healthz", api.is_alive),
            Route("/readyz", api.is_ready),
        ],
        middleware=[any_page] if settings.api_key else [],
        exception_handlers=dict.fromkeys([HTTPException, ClientDisconnect, GenqError, ValueError, 500], _refuse),
        lifespan=api.lifespan,
    )


class _Api:
    def __init__(self, client: AsyncClient, settings: GatewaySettings) -> None:
        self._client = client
        self._settings = settings
        self._reader = BodyReader(settings.model)
        self._jobs = Jobs(client)
        self._catalog = Catalog(client.store, settings.models)

    @asynccontextmanager
    async def lifespan(self, _app: Starlette) -> AsyncIterator[None]:
        async with self._client:
            yield
            await self._jobs.settle()

    async def generate(self, url: str, request: Request) -> Response:
        reservation = Reservation()
        try:
            call = await self._reader.read_call(url, request, reservation)
            await self._catalog.check(call.model)
        except BaseException as error:
            reservation.shrink(0)
            if isinstance(error, asyncio.CancelledError):  # Only the server does this, when its grace is over.
                return failure(gateway_stopping())
            raise
        return Answer(call, reservation, self._jobs, self._client.store, self._settings.keep_alive)

    async def cancel(self, request: Request) -> Response:
        name = request.path_params["id"]
        return Reply({"id": name, "cancelled": await self._jobs.cancel(name)})

    async def list_models(self, _request: Request) -> Response:
        return Reply({"object": "list", "data": list(map(_model_entry, await self._catalog.names()))})

    async def get_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        await self._catalog.check(name)
        return Reply(_model_entry(name))

    async def is_alive(self, _request: Request) -> Response:
        return PlainTextResponse("alive\n")

    async def is_ready(self, _request: Request) -> Response:
        """The gateway is ready even with no worker, because its jobs are what makes an autoscaler start one."""
        try:
            await self._catalog.names()
        except RedisUnavailable:  # Its message names the server, and this caller has shown no key.
            return PlainTextResponse("Redis is unavailable\n", 503)
        return PlainTextResponse("ready\n")


def _model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "genq"}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        asked = f"{request.method} {request.scope['path']}"
        served = f"{CHAT}, {COMPLETIONS} and /v1/models"
        reply = failure(ApiError(error.status_code, f"{error.detail}: {asked}. genq serves {served}."))
        reply.headers.update(error.headers or {})
        return reply
    return failure(error)
