"""Decides who may use the API."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from genq.gateway.settings import is_loopback
from genq.openai_api import ApiError


class Guard:
    """If there is an API key, callers must send it. If not, only local programs may call, and web pages may not."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._digest = _digest(api_key.encode()) if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if self._digest:
            _check_key(headers, self._digest)
        else:
            _check_local(headers)
        await self._app(scope, receive, send)


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()


def _check_key(headers: Headers, digest: bytes) -> None:
    scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(_digest(key.strip()), digest):
        raise ApiError(
            401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.", code="invalid_api_key"
        )


def _check_local(headers: Headers) -> None:
    """A web page gives itself away by its Origin header, or by its Host header if its site's DNS points here."""
    host = headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "origin" in headers or not is_loopback(name):
        raise ApiError(
            403,
            "This gateway has no API key, so it answers only at a loopback address, and not to web pages. "
            "Start it with GENQ_API_KEY set.",
            code="api_key_required",
        )
