"""Reads the body of an HTTP request, and turns it into a call."""

from pydantic_core import from_json
from starlette.requests import Request

from genq.openai_api import ApiError, Call, parse_call
from genq_protocol.limits import MAX_REQUEST_BYTES


async def read_call(url: str, request: Request, default_model: str | None) -> Call:
    return parse_call(url, await _read_json(request), model=default_model)


async def _read_json(request: Request) -> object:
    body = bytearray()
    async for part in request.stream():  # Starlette's own limit answers in plain text, which clients cannot read.
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise ApiError(413, f"The body may be at most {MAX_REQUEST_BYTES} bytes.")
    try:
        return from_json(body)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
