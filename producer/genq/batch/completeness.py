"""Tells whether an answer that had to have a certain form was finished."""

from genq_protocol import Request, Result
from genq_protocol.tools import is_strict

_CAUSES = {"length": "max_tokens or the end of the context", "timeout": "its timeout"}
_STOPPED = "a stop string or token"


def why_incomplete(request: Request, result: Result) -> str | None:
    """None for an answer that is whole, or that was free to end anywhere."""
    has_strict_tool = any(map(is_strict, request.callable_tools))
    if request.must_call or (has_strict_tool and result.failed_tool_calls):
        what = "tool call"
    elif request.sampling.constraint:
        what = "constrained answer"
    else:
        return None
    if result.finish_reason in _CAUSES:
        cause = _CAUSES[result.finish_reason]
    elif _was_stopped_early(request, result):
        cause = _STOPPED
    else:
        return None
    return f"The {what} was cut off after {result.usage.completion_tokens} tokens, by {cause}."


def _was_stopped_early(request: Request, result: Result) -> bool:
    """`finish_reason` cannot tell: it is the same after a stop string or token as after a whole answer."""
    sampling = request.sampling
    if not (sampling.stop or sampling.stop_token_ids):
        return False
    # A call that is held to a grammar can fail only by being cut off.
    if result.failed_tool_calls and (request.must_call or all(map(is_strict, request.callable_tools))):
        return True
    return result.stopped_early
