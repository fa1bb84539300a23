"""OpenAI's statuses and error bodies."""

from typing import Any, get_args

from pydantic import ValidationError

from genq_protocol import GenqError, JobConflict, JobFailed, JobNotFound, RedisUnavailable
from genq_protocol.errors import ErrorCode, describe, shortened

# OpenAI's clients send a request again after a 5xx, so only what may go better next time gets one.
_OUR_FAULT = {"non_finite_logits", "model_changed", "worker_lost", "log_lost", "internal_error"}


class ApiError(GenqError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())  # It may quote junk, and has to fit in JSON.
        self.status = status
        self.code = code
        self.param = param


def invalid(place: str, problem: str) -> ApiError:
    """`place` is a field of the body, or a path into one, such as `messages.0.content`."""
    place = shortened(place)
    return ApiError(400, f"{place}: {problem}", param=place.partition(".")[0])


def error_response(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. An error that genq does not know is a 500 that quotes nothing."""
    known = as_api_error(error)
    kind = "server_error" if known.status >= 500 else "invalid_request_error"
    return known.status, {"error": {"message": str(known), "type": kind, "param": known.param, "code": known.code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return ApiError(400, describe(error))
        case ValueError():
            return ApiError(400, str(error))
        case JobFailed(code="prompt_too_long"):
            return ApiError(400, str(error), code="context_length_exceeded")
        case JobFailed():
            is_callers_fault = error.code in get_args(ErrorCode) and error.code not in _OUR_FAULT
            return ApiError(400 if is_callers_fault else 500, str(error), code=error.code)
        case JobNotFound():
            return ApiError(404, str(error), code="job_not_found")
        case JobConflict():
            return ApiError(409, str(error), code="job_conflict")
        case RedisUnavailable():
            return ApiError(503, str(error), code="redis_unavailable")
    return ApiError(500, "genq met an error that it did not expect.", code="internal_error")
