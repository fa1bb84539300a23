"""Reads the body of an HTTP request, and turns it into a call."""

import asyncio
import io
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pydantic_core import from_json
from starlette.requests import Request

from genq.gateway.budget import Budget, Share
from genq.openai_api import ApiError, Call, parse_call
from genq.openai_api.errors import invalid
from genq.sizes.json_size import TooManyValues, leading_fields, measure_json
from genq_protocol.limits import MAX_REQUEST_BYTES

# A body of up to this size cannot exceed any limit. It is parsed on the event loop, and needs no reservation.
_SMALL_BYTES = 2**17
_MOST_BODY_BYTES = 2 * MAX_REQUEST_BYTES
_MOST_PARSED_BYTES = 2**28
_PARSED_GROWTH = 64  # A body of short messages takes about this many times its size once it is parsed.
_STALL_SECONDS = 30
# With one thread, only one large body at a time takes the memory that parsing needs.
_PARSER = ThreadPoolExecutor(1, "genq-gateway-parser")


@dataclass
class Reservation:
    """What one call holds of the gateway's memory. A small call holds nothing."""

    body: Share | None = None
    parsed: Share | None = None

    def shrink(self, body_bytes: int) -> None:
        """Release the parsed share, and all but `body_bytes` of the body's share."""
        if self.body:
            self.body.shrink(body_bytes)
        if self.parsed:
            self.parsed.release()


class BodyReader:
    """A large body that finds no room waits in its socket, which slows its sender.

    Parsed bodies have a budget of their own. They take far more memory, but a slow sender cannot make them hold it.
    """

    def __init__(self, default_model: str | None) -> None:
        self._default_model = default_model
        self._bodies = Budget(_MOST_BODY_BYTES)
        self._parsed = Budget(_MOST_PARSED_BYTES)

    async def read_call(self, url: str, request: Request, reservation: Reservation) -> Call:
        """The caller must give back what this puts in `reservation`, even if it raises."""
        body = await self._read_body(request, reservation)
        if not reservation.body:
            return parse_call(url, _parse_json(body.getvalue()), model=self._default_model)
        reservation.body.shrink(body.tell())
        reservation.parsed = await self._parsed.take(body.tell() * _PARSED_GROWTH)
        parsed = await asyncio.get_running_loop().run_in_executor(_PARSER, _parse_large, url, body, self._default_model)
        if isinstance(parsed, ApiError):
            raise parsed
        return parsed

    async def _read_body(self, request: Request, reservation: Reservation) -> io.BytesIO:
        """Starlette's own limit answers in plain text, which clients cannot read."""
        most_bytes = int(request.headers.get("content-length", MAX_REQUEST_BYTES))
        _check_length(most_bytes)
        body = io.BytesIO()
        parts = request.stream()
        async for part in parts:
            body.write(part)
            if body.tell() > _SMALL_BYTES:
                # Reserving the whole length at once keeps two half-read bodies from deadlocking.
                reservation.body = await self._bodies.take(most_bytes)
                await _read_rest(parts, body)
                break
        return body


async def _read_rest(parts: AsyncIterator[bytes], body: io.BytesIO) -> None:
    """A sender that has gone silent must not keep others waiting for its room."""
    try:
        while part := await asyncio.wait_for(anext(parts, b""), _STALL_SECONDS):
            _check_length(body.tell() + len(part))
            body.write(part)
    except TimeoutError:
        raise ApiError(408, f"No more of the body came for {_STALL_SECONDS} seconds.") from None


def _check_length(length: int) -> None:
    if length > MAX_REQUEST_BYTES:
        raise ApiError(413, f"The body may be at most {MAX_REQUEST_BYTES} bytes.")


def _parse_large(url: str, body: io.BytesIO, default_model: str | None) -> Call | ApiError:
    try:
        with body:  # Closing it frees the bytes before the fields are checked.
            _check_values(body.getvalue())
            given = _parse_json(body.getvalue())
        return parse_call(url, given, model=default_model)
    except ApiError as error:
        # The error's traceback would keep the parsed body in memory until the next garbage collection.
        return ApiError(error.status, str(error), code=error.code, param=error.param)


def _check_values(body: bytes) -> None:
    try:
        measure_json(body)
    except TooManyValues as error:
        problem = f"The body is too large: {error}."
        if fields := leading_fields(body[: error.fitting_bytes]):
            raise invalid(next(reversed(fields)), problem) from None
        raise ApiError(400, problem) from None


def _parse_json(body: bytes) -> object:
    try:
        return from_json(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
