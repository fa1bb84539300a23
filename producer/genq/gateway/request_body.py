"""Reads the body of an HTTP request, and turns it into a call."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

from pydantic_core import from_json
from starlette.requests import Request

from genq.json_size import TooManyValues, leading_fields, measure_json
from genq.openai_api import ApiError, Call, parse_call
from genq.openai_api.errors import invalid
from genq_protocol.limits import MAX_REQUEST_BYTES

# A body of up to this size is too small to pass a limit, and is parsed on the event loop.
_SMALL_BYTES = 2**17
# With one thread, only one large body at a time takes the memory that parsing needs.
_PARSER = ThreadPoolExecutor(1, "genq-gateway-parser")


async def read_call(url: str, request: Request, default_model: str | None) -> Call:
    body = await _read_body(request)
    if body.tell() <= _SMALL_BYTES:
        return parse_call(url, _parse_json(body.getvalue()), model=default_model)
    parsed = await asyncio.get_running_loop().run_in_executor(_PARSER, _parse_large, url, body, default_model)
    if isinstance(parsed, ApiError):
        raise parsed
    return parsed


async def _read_body(request: Request) -> io.BytesIO:
    """Starlette's own limit answers in plain text, which clients cannot read."""
    _check_length(int(request.headers.get("content-length", 0)))
    body = io.BytesIO()
    async for part in request.stream():
        _check_length(body.tell() + len(part))
        body.write(part)
    return body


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
