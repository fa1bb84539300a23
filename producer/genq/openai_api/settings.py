"""Reads a body's sampling fields as OpenAI and llama.cpp mean them."""

from hashlib import blake2b
from typing import Any

from genq.openai_api.bodies import Body, ChatBody, CompletionBody
from genq.openai_api.errors import ApiError, invalid
from genq_protocol import Sampling

_COMPLETION_TOKENS = 16
# Each field has a floor and a replacement. As in llama.cpp, a value below the floor is replaced.
_FLOORS = {"dry_base": (1, None), "dry_multiplier": (0, 0), "dynatemp_range": (0, 0), "min_p": (0, 0)}


def read_sampling(body: ChatBody | CompletionBody, passed_on: dict[str, Any]) -> Sampling:
    """`passed_on` are the body's fields that are spelt as in `Sampling`."""
    if unknown := passed_on.keys() - Sampling.model_fields.keys():
        name = min(unknown)[:100]
        raise ApiError(400, f"genq does not support the parameter {name!r}.", code="unknown_parameter", param=name)
    if "prompt_logprobs" in passed_on:
        raise invalid("prompt_logprobs", "to score a prompt, ask for a completion with echo and logprobs")
    respelt: dict[str, Any] = {"max_tokens": _max_tokens(body), "typical_p": body.typical_p}
    fields = passed_on | respelt | {"logprobs": _logprobs(body)}
    for name, (floor, instead) in _FLOORS.items():
        if isinstance(fields.get(name), int | float) and fields[name] < floor:
            fields[name] = instead
    if isinstance(fields.get("stop"), list):
        fields["stop"] = [stop for stop in fields["stop"] if stop != ""]
    schema = body.response_format.constraint if body.response_format else None
    _check_agreement(fields, has_format=schema is not None)
    if schema is not None:
        fields["json_schema"] = schema
    if fields.get("frequency_penalty") or fields.get("presence_penalty"):
        fields = {"penalize_prompt": False, "repeat_last_n": -1} | fields
    return Sampling.model_validate(fields)


def for_sample(sampling: Sampling, index: int) -> Sampling:
    """Each of `n` samples gets its own seed, by hashing. With `seed + index`, nearby seeds would share samples."""
    if index == 0 or sampling.seed in (None, -1):
        return sampling
    digest = blake2b(f"{sampling.seed} {index}".encode(), digest_size=6).digest()
    return sampling.model_copy(update={"seed": int.from_bytes(digest)})


def _check_agreement(fields: dict[str, Any], has_format: bool) -> None:
    """`Sampling` checks these too, but its messages name fields that the caller may not have sent."""
    constraints = ["response_format"] if has_format else []
    constraints += (name for name in ("json_schema", "regex", "grammar") if name in fields)
    if len(constraints) > 1:
        raise invalid(constraints[0], f"give this or {constraints[1]}, and not both")
    least, most = fields.get("min_tokens"), fields["max_tokens"]
    if isinstance(least, int) and most is not None and least > most:
        raise invalid("min_tokens", f"it is more than the answer's limit of {most} tokens")


def _max_tokens(body: Body) -> int | None:
    default = _COMPLETION_TOKENS if isinstance(body, CompletionBody) else -1
    limits = (body.max_completion_tokens, body.max_tokens, body.n_predict, default)
    limit = next(limit for limit in limits if limit is not None)
    return None if limit < 0 else limit


def _logprobs(body: ChatBody | CompletionBody) -> Any:
    if isinstance(body, CompletionBody):
        return body.n_probs or body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true")
    return body.n_probs or (body.top_logprobs if body.logprobs else None)
