"""The base classes of everything that crosses between a producer and a worker."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Input(BaseModel):
    """Written by users, so a misspelt field is an error. Errors never quote the input: it may be a prompt."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)


class Output(BaseModel):
    """Written by workers. Unknown fields are skipped, so a newer worker can serve an older reader."""

    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)


def _encodable(text: str) -> str:
    text.encode()  # A lone surrogate raises here, at the caller, and not in a worker's tokenizer.
    return text


Text = Annotated[str, AfterValidator(_encodable)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
