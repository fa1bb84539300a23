"""Words an error in the terms of the body that was sent. genq's own messages name the fields of `Request`."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from genq.openai_api.errors import ApiError, as_api_error
from genq_protocol import JobFailed, Request, Sampling
from genq_protocol.errors import shortened, what_is_wrong

# The fields of a body from which a field of `Request` or `Sampling` can come. The first that was sent is used.
_SOURCES = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
    "typical_p": ("typical_p", "typ_p"),
    "logprobs": ("n_probs", "logprobs"),
    "prompt_logprobs": ("echo",),
    "json_schema": ("json_schema", "response_format"),
    "think": ("think", "chat_template_kwargs", "reasoning_effort"),
    "prompt": ("prompt", "messages"),
}
# The field of `Request` that is at fault when a job's error names none.
_BLAMED = {
    "prompt_too_long": "prompt",
    "empty_prompt": "prompt",
    "no_chat_template": "messages",
    "chat_template_error": "messages",
    "invalid_image": "messages",
}
_FIELDS = Request.model_fields.keys() | Sampling.model_fields.keys()
# A name such as `think` or `prompt` is also a plain word, so it counts as a field only in one of these phrases.
_FIELD_NAME = re.compile(
    r"""(?<![\w"'`./-])(?:
        [a-z]+(?:_[a-z]+)+
        | (?:(?<=Leave\ out\ ) | (?<=Cannot\ follow\ ) | (?<=\d\ in\ ))[a-z]+
        | [a-z]+(?=[=\[])
    )(?![\w"'`/-])""",
    re.VERBOSE,
)
_SENTENCE_GAP = re.compile(r"(?<=\.) (?=[A-Z])")
_TOKEN_FILTERS = ("allowed_token_ids", "logit_bias", "min_tokens", "json_schema", "regex", "grammar", "tool_choice")


def body_error(error: ValidationError, given: dict[str, Any]) -> ApiError:
    """For a body that is wrong in itself."""
    sent = sent_fields(given)
    first = error.errors(include_url=False, include_context=False)[0]
    path = _path_in(given, first["loc"], sent, is_missing=first["type"] == "missing")
    problem = _renamed(what_is_wrong(first), sent)
    if not path:
        return ApiError(400, problem, param=next(_fields_named(problem, sent), None))
    return ApiError(400, f"{'.'.join(map(shortened, path))}: {problem}", param=shortened(path[0]))


def job_error(error: JobFailed, sent: Collection[str]) -> ApiError:
    """For a job that a worker refused or failed."""
    known = as_api_error(error)
    if known.status != 400:
        return known
    if error.code == "no_token_allowed":
        filters = list(filter(None, (_spelling(name, sent) for name in _TOKEN_FILTERS)))
        cause = f"{error.message.partition(':')[0]}: every token is ruled out"
        message = f"{cause} by {' and '.join(filters)}." if filters else f"{cause}."
    elif error.code == "no_chat_template":
        message = "This model has no chat template, so it cannot take messages. Send its text to /v1/completions."
    elif error.code == "chat_template_error":  # It quotes the template, whose words are not fields.
        message = error.message
    else:
        message = _renamed(_without_foreign_advice(error.message, sent), sent)
    param = _spelling(_BLAMED.get(error.code, ""), sent) or next(_fields_named(message, sent), None)
    if error.code == "prompt_too_long":
        message = _overflow_words(error.message) + message
    return ApiError(400, message, code=known.code, param=param)


def sent_fields(given: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in given.items() if value is not None)


def _overflow_words(message: str) -> str:
    """Clients detect an overflow by OpenAI's wording. LiteLLM looks for the first clause, and LangChain the last."""
    size = re.search(r"holds (\d+)", message)
    limit = f"{size[1]} tokens" if size else "too small"
    return f"This model's maximum context length is {limit}, and the input exceeds the context window. "


def _spelling(field: str, sent: Collection[str]) -> str | None:
    return next((name for name in _SOURCES.get(field, (field,)) if name in sent), None)


def _renamed(message: str, sent: Collection[str]) -> str:
    return _FIELD_NAME.sub(lambda name: _spelling(name[0], sent) or name[0], message)


def _without_foreign_advice(message: str, sent: Collection[str]) -> str:
    """The first sentence gives the cause. Later ones give advice, which may be about fields that were not sent."""
    if "think" not in sent:
        message = message.replace("Set think=False.", "Turn thinking off.")
    cause, *advice = _SENTENCE_GAP.split(message)
    fitting = [sentence for sentence in advice if _fits(sentence, sent)]
    return " ".join([cause, *fitting])


def _fits(advice: str, sent: Collection[str]) -> bool:
    for name in _FIELD_NAME.finditer(advice):
        gives_a_value = advice.startswith("=", name.end())  # Another spelling would take other values.
        was_sent = name[0] in sent if gives_a_value else _spelling(name[0], sent)
        if name[0] in _FIELDS and not was_sent:
            return False
    return True


def _fields_named(message: str, sent: Collection[str]) -> Iterator[str]:
    opening = re.findall(r"^\w+", message)
    return (name for name in opening + _FIELD_NAME.findall(message) if name in sent)


def _path_in(given: Any, location: Sequence[int | str], sent: Collection[str], is_missing: bool) -> list[str]:
    """The steps of pydantic's location that exist in the body. The others are the names of a union's branches."""
    steps = [step for step in location if step != "sampling"]
    if steps:
        steps[0] = _spelling(str(steps[0]), sent) or steps[0]
    path = []
    for step in steps[:-1] if is_missing else steps:
        is_key = isinstance(given, dict) and step in given
        is_index = isinstance(given, list) and isinstance(step, int) and step < len(given)
        if is_key or is_index:
            given = given[step]
            path.append(str(step))
    return [*path, str(steps[-1])] if is_missing else path
