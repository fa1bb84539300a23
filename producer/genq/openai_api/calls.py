"""Turns a request's body into the jobs that answer it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from genq.openai_api.bodies import ChatBody, CompletionBody
from genq.openai_api.errors import ApiError, invalid
from genq.openai_api.settings import for_sample, read_sampling
from genq_protocol import Message, Request, Sampling
from genq_protocol.limits import MAX_REQUEST_BYTES

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MOST_CHOICES = 2048

_JOB_FIELDS = ("model", "priority", "timeout", "queue_timeout", "cache_scope")


@dataclass(frozen=True)
class Call:
    """One call of the API. It has a request for each choice: the first prompt's `n`, then the next prompt's."""

    body: ChatBody | CompletionBody
    model: str
    requests: list[Request]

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
        return error


def parse_call(url: str, given: object, **defaults: Any) -> Call:
    """`defaults` are fields of `Request`, such as `model`. Raises `ApiError` or `ValueError` for a bad body."""
    if url not in (CHAT, COMPLETIONS):
        raise ApiError(404, f"genq serves only {CHAT} and {COMPLETIONS}.", code="unknown_url")
    body = ChatBody.model_validate(given) if url == CHAT else CompletionBody.model_validate(given)
    passed_on = dict(body.model_extra or {})
    shared = defaults | {name: passed_on.pop(name) for name in _JOB_FIELDS if name in passed_on}
    if not shared.get("model"):
        raise invalid("model", "give the name of a model")
    sampling = read_sampling(body, passed_on)
    requests: list[Request] = []
    size = 0
    for fields in [_chat(body, sampling)] if isinstance(body, ChatBody) else _completions(body, sampling):
        request = Request.model_validate(shared | fields)
        size += body.n * len(request.model_dump_json(exclude_defaults=True))
        if size > MAX_REQUEST_BYTES:  # Each choice is stored whole, so a small body can ask for a lot.
            raise ApiError(413, f"The choices' requests come to more than {MAX_REQUEST_BYTES} bytes together.")
        requests += (request.model_copy(update={"sampling": for_sample(request.sampling, i)}) for i in range(body.n))
    return Call(body, shared["model"], requests)


def _chat(body: ChatBody, sampling: Sampling) -> dict[str, Any]:
    if body.response_format and body.tool_choice not in (None, "auto", "none"):
        sampling = sampling.model_copy(update={"json_schema": None})  # A forced call leaves no answer to shape.
    by_effort = None if body.reasoning_effort is None else body.reasoning_effort not in ("none", "minimal")
    switches = (body.think, body.chat_template_kwargs.enable_thinking, by_effort)
    return {
        "messages": list(map(_message, body.messages)),
        "sampling": sampling,
        "think": next((switch for switch in switches if switch is not None), None),
        "tools": body.tools or None,
        "tool_choice": body.tool_choice,
    }


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Clients send back whatever their SDK put in a reply, such as `refusal` and `parsed`."""
    message = {name: given[name] for name in Message.model_fields if given.get(name) is not None}
    message["reasoning_content"] = given.get("reasoning_content") or given.get("reasoning")
    if given.get("role") == "developer":
        message["role"] = "system"
    if given.get("role") == "assistant":
        message.setdefault("content", "")
    return message


def _completions(body: CompletionBody, sampling: Sampling) -> Iterator[dict[str, Any]]:
    if body.best_of > body.n:
        raise invalid("best_of", "genq does not rank samples. Ask for n of them, with logprobs")
    is_many = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = body.prompt if is_many else [body.prompt]
    if len(prompts) * body.n > MOST_CHOICES:
        raise invalid("prompt", f"the number of prompts times n may be at most {MOST_CHOICES}")
    for prompt in prompts:
        # Only a worker has the tokenizer, so the text of token ids comes back with their scores.
        is_scored = body.echo and (sampling.logprobs is not None or not isinstance(prompt, str))
        scores = {"prompt_logprobs": (sampling.logprobs or 0) if is_scored else None}
        yield {"prompt": prompt, "sampling": sampling.model_copy(update=scores)}
