"""Whole responses, in JSON."""

import logging
from typing import Any

from pydantic_core import to_json
from starlette.responses import JSONResponse

from genq import GenqError
from genq.openai_api import ApiError, error_response

log = logging.getLogger(__name__)


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        self.content = content  # A stream that has begun sends it as an event.
        return to_json(content)


def failure(error: Exception) -> Reply:
    status, body = error_response(error)
    if status == 500 and not isinstance(error, GenqError):
        log.error("An error that was not expected", exc_info=error)
    return Reply(body, status, headers={"www-authenticate": "Bearer"} if status == 401 else None)


def gateway_stopping() -> ApiError:
    return ApiError(503, "The gateway is stopping. Ask again.", code="gateway_stopping")
