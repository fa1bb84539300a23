"""Turns a request's body into the jobs that answer it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from genq.openai_api.bodies import ChatBody, CompletionBody
from genq.openai_api.cache_scope import cache_scope
from genq.openai_api.errors import ApiError, invalid
from genq.openai_api.messages import read_messages, read_tools
from genq.openai_api.settings import for_sample, read_sampling
from genq.openai_api.wording import body_error, job_error, sent_fields
from genq.sizes.json_size import measure_json
from genq.sizes.request_size import find_excess
from genq_protocol import JobFailed, Request, Sampling
from genq_protocol.limits import MAX_REQUEST_BYTES

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MOST_CHOICES = 2048
_MOST_SETTINGS_MEMORY = 256 * 2**20

_JOB_FIELDS = ("model", "priority", "timeout", "queue_timeout")
_REQUEST = TypeAdapter(Request)


@dataclass
class Call:
    """One call of the API. It has a request for each choice: the first prompt's `n`, then the next prompt's."""

    body: ChatBody | CompletionBody
    model: str
    requests: list[Request]
    sent: frozenset[str]  # The names of the body's fields.
    size: int  # The bytes of all its requests together, as JSON.

    @property
    def is_chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    @property
    def id_prefix(self) -> str:
        return "chatcmpl-" if self.is_chat else "cmpl-"

    @property
    def most_tool_calls(self) -> int | None:
        return 1 if isinstance(self.body, ChatBody) and not self.body.parallel_tool_calls else None

    @property
    def echoes(self) -> bool:
        return isinstance(self.body, CompletionBody) and self.body.echo

    def reworded(self, error: Exception) -> Exception:
        """The error of one of this call's jobs, as its caller should read it."""
        return job_error(error, self.sent) if isinstance(error, JobFailed) else error

    def drop_input(self) -> int:
        """Keep only what the response needs, once the jobs are queued. Returns the length of the prompts that stay."""
        self.body = self.body.without_input()
        self.requests = list(map(self._for_response, self.requests))
        return sum(len(request.prompt or "") for request in self.requests[:: self.body.n])

    def _for_response(self, request: Request) -> Request:
        """A prompt's text is needed to echo it, and for the offsets of the tokens that follow it."""
        scores = Sampling(logprobs=request.sampling.logprobs, prompt_logprobs=request.sampling.prompt_logprobs)
        needs_text = isinstance(request.prompt, str) and (self.echoes or scores.logprobs is not None)
        return Request.model_construct(prompt=request.prompt if needs_text else None, sampling=scores)


def parse_call(url: str, given: object, **defaults: Any) -> Call:
    """`defaults` are fields of `Request`, such as `model`. Raises `ApiError` for a bad body."""
    if url not in (CHAT, COMPLETIONS):
        raise ApiError(404, f"genq serves only {CHAT} and {COMPLETIONS}.", code="unknown_url")
    if not isinstance(given, dict):
        raise ApiError(400, "The body is not a JSON object.")
    if excess := find_excess(given):
        raise invalid(*excess)
    try:
        body = ChatBody.model_validate(given) if url == CHAT else CompletionBody.model_validate(given)
        passed_on = dict(body.model_extra or {})
        shared = defaults | {name: passed_on.pop(name) for name in _JOB_FIELDS if name in passed_on}
        if not shared.get("model"):
            raise invalid("model", "give the name of a model")
        requests, size = _requests(body, shared | {"cache_scope": cache_scope(body)}, read_sampling(body, passed_on))
    except ValidationError as error:
        raise body_error(error, given) from None
    return Call(body, shared["model"], requests, sent_fields(given), size)


def _requests(body: ChatBody | CompletionBody, shared: dict[str, Any], sampling: Sampling) -> tuple[list[Request], int]:
    """A request for each choice, and their size together."""
    requests: list[Request] = []
    size = 0
    prompts = [_chat(body, shared, sampling)] if isinstance(body, ChatBody) else _completions(body, shared, sampling)
    for request in prompts:
        size += body.n * len(_REQUEST.dump_json(request, exclude_defaults=True, ensure_ascii=True))
        if size > MAX_REQUEST_BYTES:  # Each choice is stored whole, so a small body can ask for a lot.
            raise ApiError(413, f"The choices' requests come to more than {MAX_REQUEST_BYTES} bytes together.")
        requests += (request.model_copy(update={"sampling": for_sample(request.sampling, i)}) for i in range(body.n))
    return requests, size


def _check_settings_fit(sampling: Sampling, choices: int) -> None:
    """Each choice's result has its own copy of the settings, which may hold a schema or a long list of ids."""
    if choices == 1:
        return
    settings = measure_json(sampling.model_dump_json(exclude_defaults=True).encode())
    if choices * settings.memory > _MOST_SETTINGS_MEMORY:
        raise ApiError(413, f"The sampling settings are too large to repeat for {choices} choices. Ask for fewer.")


def _chat(body: ChatBody, shared: dict[str, Any], sampling: Sampling) -> Request:
    _check_settings_fit(sampling, body.n)
    if body.response_format and _forces_a_call(body.tool_choice):
        sampling = sampling.model_copy(update={"json_schema": None})  # A forced call leaves no answer to shape.
    fields = {
        "messages": read_messages(body.messages),
        "sampling": sampling,
        "think": body.think,
        "reasoning_effort": body.reasoning_effort,
        "chat_template_kwargs": body.chat_template_kwargs,
        "tools": read_tools(body.tools),
        "tool_choice": body.tool_choice,
    }
    return Request.model_validate(shared | fields)


def _forces_a_call(tool_choice: Any) -> bool:
    match tool_choice:
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            return allowed.get("mode") == "required"
    return tool_choice not in (None, "auto", "none")


def _completions(body: CompletionBody, shared: dict[str, Any], sampling: Sampling) -> Iterator[Request]:
    if body.best_of > body.n:
        raise invalid("best_of", "genq does not rank samples, so it cannot draw more than it returns")
    is_many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = body.prompt if is_many else [body.prompt]
    if len(prompts) * body.n > MOST_CHOICES:
        raise invalid("prompt", f"a call may have at most {MOST_CHOICES} choices, over all of its prompts")
    _check_settings_fit(sampling, len(prompts) * body.n)
    for index, prompt in enumerate(prompts):
        place = f"prompt.{index}" if is_many else "prompt"
        # Only a worker has the tokenizer, so the text of token ids comes back with their scores.
        is_scored = body.echo and (sampling.logprobs is not None or not isinstance(prompt, str))
        scores = {"prompt_logprobs": (sampling.logprobs or 0) if is_scored else None}
        if not _is_text_or_ids(prompt):
            raise invalid(place, "give a text, a list of token ids, or a list of either")
        request = _with_prompt(shared, prompt, place)
        # Validating the settings along with each prompt would give each a copy of their lists.
        yield request.model_copy(update={"sampling": sampling.model_copy(update=scores)})


def _with_prompt(shared: dict[str, Any], prompt: object, place: str) -> Request:
    """`place` is this prompt's path in the body. Errors give it, since `Request` cannot say which prompt is wrong."""
    try:
        return Request.model_validate(shared | {"prompt": prompt})
    except ValidationError as error:
        refusal = body_error(error, shared | {"prompt": prompt})
    if refusal.param == "prompt":
        raise ApiError(400, place + str(refusal).removeprefix("prompt"), param="prompt")
    raise refusal


def _is_text_or_ids(prompt: object) -> bool:
    if isinstance(prompt, list):
        return all(isinstance(id, int | float) for id in prompt[:1])
    return isinstance(prompt, str)
