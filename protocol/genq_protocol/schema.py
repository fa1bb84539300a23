"""The base classes of everything that crosses between a producer and a worker."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from genq_protocol.limits import MAX_JSON_DEPTH, MAX_OBJECT_VALUES

_SLICE_CHARACTERS = 2**20


class Input(BaseModel):
    """Written by users, so a misspelt field is an error. Errors never quote the input: it may be a prompt."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        revalidate_instances="always",  # `model_copy` checks nothing.
    )


class Output(BaseModel):
    """Written by workers. Unknown fields are skipped, so a newer worker can serve an older reader."""

    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)


def _encodable(text: str) -> str:
    """A lone surrogate raises here, at the caller, and not in a worker's tokenizer."""
    if not text.isascii():
        for start in range(0, len(text), _SLICE_CHARACTERS):  # Encoding reserves up to four bytes a character.
            text[start : start + _SLICE_CHARACTERS].encode()
    return text


def plain_json(value: dict[str, Any]) -> dict[str, Any]:
    """A copy of `value`, if any JSON reader could take it."""
    check_depth(value, MAX_JSON_DEPTH)
    try:
        return dict(json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()))
    except TypeError as error:
        raise ValueError(str(error)) from None


def _few_values(value: dict[str, Any]) -> dict[str, Any]:
    """This runs before `plain_json`, so that a huge value is refused before it is copied."""
    if has_more_values(value, MAX_OBJECT_VALUES):
        raise ValueError(f"it has more than {MAX_OBJECT_VALUES} values")
    return value


def has_more_values(value: dict[str, Any] | list[Any], most: int) -> bool:
    """Whether `value` holds more than `most` values, at any depth. It stops counting as soon as it knows."""
    count = 0
    unseen: list[Any] = [value]
    while unseen:
        container = unseen.pop()
        count += len(container)
        if count > most:
            return True
        children = container.values() if isinstance(container, dict) else container
        unseen += (child for child in children if isinstance(child, dict | list | tuple))
    return False


def check_depth(value: object, allowed: int) -> None:
    if isinstance(value, dict | list | tuple):
        if not allowed:
            raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")
        for child in value.values() if isinstance(value, dict) else value:
            check_depth(child, allowed - 1)


# Put this after any length constraint. Otherwise pydantic's error would speak of items and not of characters.
ENCODABLE = AfterValidator(_encodable)
Text = Annotated[str, ENCODABLE]
Name = Annotated[str, Field(min_length=1, max_length=256), ENCODABLE]
JsonObject = Annotated[dict[str, Any], AfterValidator(_few_values), AfterValidator(plain_json)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
