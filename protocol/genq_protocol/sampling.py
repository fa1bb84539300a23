"""How a job chooses its tokens and when it stops."""

from typing import Annotated

from pydantic import Field, field_validator

from genq_protocol.schema import Input, Text, TokenId


class Sampling(Input):
    """A value left as None comes from the model's generation_config.json, else it is neutral."""

    max_tokens: int | None = Field(
        default=None, ge=1, description="Most tokens to write. Default: the room left in the context."
    )
    temperature: float | None = Field(default=None, description="Higher is more random; 0 is greedy.")
    top_k: int | None = Field(default=None, description="Keep the k likeliest tokens; 0 keeps all.")
    top_p: float | None = Field(
        default=None, ge=0, le=1, description="Keep the likeliest tokens that add up to this probability."
    )
    min_p: float | None = Field(
        default=None, ge=0, le=1, description="Drop tokens less likely than this share of the best."
    )
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes the draws repeatable; -1 picks one at random."
    )
    stop: list[Annotated[Text, Field(min_length=1, max_length=1000)]] = Field(
        default=[], max_length=128, description="Stop before any of these strings."
    )
    stop_token_ids: list[TokenId] = Field(default=[], description="Stop at any of these token ids.")
    ignore_eos: bool = Field(default=False, description="Write on past the model's end-of-text tokens.")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop
